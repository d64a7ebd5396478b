// The kernels for sequences whose keys all fit one tile. docs/architecture.md explains them.
#pragma once

#include "core/buffers.h"
#include "core/feature_sets.h"
#include "cuda/device/kernel.h"
#include "cuda/device/mma/config.h"
#include "cuda/device/passes/config.h"
#include "cuda/device/warp/sizes.h"

namespace jax_attn::sm80::few_keys {

// A step is a whole softmax, beside which a branch for each feature costs nothing. The slope of a
// soft cap would need a third tile of scores.
struct Features : FeatureSet<0, kPattern | kBias | kDropout> {};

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

// Numbers the sequences of all entries. Each packed one fits a tile, and the padding before and
// after them is cut into pieces that do.
struct Sequences {
  int per_entry;

  JAX_ATTN_INLINE static Sequences of(const Problem& problem, int tile) {
    if (!problem.is_packed()) return {1};
    return {problem.boundaries + 1 + greater(problem.queries, problem.keys) / tile};
  }

  JAX_ATTN_INLINE Sequence at(const Problem& problem, uint32_t number, int tile) const {
    if (!problem.is_packed()) return problem.sequence(number);
    const int batch = number / per_entry, index = number % per_entry + 1;
    if (index < problem.boundaries) return problem.sequence(batch, index);
    const auto padding = [&](Side side) {
      const Interval front = problem.packed_extent(side, batch, 0);
      const int piece = index - problem.boundaries, later = piece - ceil_div(front.size(), tile);
      const Interval whole =
          later < 0 ? front : problem.packed_extent(side, batch, problem.boundaries);
      const int first = lesser(whole.begin + (later < 0 ? piece : later) * tile, whole.end);
      return Interval::of_size(first, tile).intersect(whole);
    };
    return {batch, padding(Side::kQueries), padding(Side::kKeys), {}, 0};
  }
};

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

// A key head's steps are the tiles of all its query heads, and an item is one of `parts` equal
// shares of them. A block takes the item of its own index, and every so many after it.
struct BackwardWork {
  int items;
  int parts;
  int query_tiles;  // of one head of one sequence
  int steps;        // of one key head
};

struct BackwardParams {
  Problem problem;
  BackwardBuffers buffers;
  Sequences sequences;
  BackwardWork work;
  passes::KeySums key_sums;  // if there are several parts
  bool sums_bias;            // each block has a plane of `d_bias`, to which all its steps add
};

template <class Element, class Tiles>
struct BackwardStorage;

template <class Element, class Tiles>
struct Backward : Kernel<BackwardParams, BackwardStorage<Element, Tiles>, Tiles::kThreads,
                         Tiles::kBackwardBlocks> {};

}  // namespace jax_attn::sm80::few_keys
