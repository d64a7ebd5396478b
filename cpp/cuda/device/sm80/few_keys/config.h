// The portable kernels for sequences whose keys all fit one tile.
#pragma once

#include "cuda/device/few_keys/config.h"
#include "cuda/device/kernel.h"
#include "cuda/device/mma/config.h"
#include "cuda/device/warp/sizes.h"

namespace jax_attn::sm80::few_keys {

using namespace jax_attn::few_keys;

// A tile has as many queries as keys, and a block has a warp for every 16 of them. A head that is
// smaller than its tile loads with zeros.
template <int kSizeT, int kHeadSizeT>
struct Tiles {
  static constexpr int kSize = kSizeT, kHeadSize = kHeadSizeT;
  static constexpr int kThreads = kSize / warp::kRows * warp::kThreads;
  using Scores = warp::Accumulator<kSize>;

  // The backward kernel has the keys and values, two stages of queries and dO, and P and dS.
  static constexpr int kBackwardBytes = (6 * kHeadSize + 2 * kSize) * kSize * sizeof(uint16_t);

  // That leaves a thread 168 registers where they suffice, and otherwise 255.
  static constexpr int kBackwardBlocks = (kSize + kHeadSize <= 96 ? 384 : 256) / kThreads;

  // Whether there are registers to spare for the gradient of a bias.
  static constexpr bool kMaySumBias = kSize <= BiasGradient::kFold && kHeadSize <= 64;
};

// A call takes the first that fits it. From 128 keys on, the general forward kernels are as fast.
using ForwardVariants = TypeList<Tiles<16, 64>, Tiles<16, 128>, Tiles<32, 64>, Tiles<32, 128>,
                                 Tiles<64, 32>, Tiles<64, 64>, Tiles<64, 128>>;
using BackwardVariants = decltype(ForwardVariants{} + TypeList<Tiles<128, 64>>{});

struct ForwardParams {
  Problem problem;
  ForwardBuffers buffers;
  Sequences sequences;
  int query_tiles;  // of one head of one sequence
};

template <class Element, class Tiles>
struct ForwardStorage;

template <class Element, class Tiles>
struct Forward : Kernel<ForwardParams, ForwardStorage<Element, Tiles>, Tiles::kThreads,
                        512 / Tiles::kThreads> {};

template <class Element, class Tiles>
struct BackwardStorage;

template <class Element, class Tiles>
struct Backward : Kernel<BackwardParams, BackwardStorage<Element, Tiles>, Tiles::kThreads,
                         Tiles::kBackwardBlocks> {};

}  // namespace jax_attn::sm80::few_keys
