// The decoding kernel, for every GPU since Ampere: at the speed of memory, mma.sync is enough.
// docs/architecture.md explains its loop.
#pragma once

#include "core/key_split.h"
#include "cuda/device/kernel.h"
#include "cuda/device/mma/config.h"
#include "cuda/device/warp/sizes.h"
#include "gpu/split_kv.h"

#include <type_traits>

namespace jax_attn::decoding {

// So many warps work on one key head. Each holds 16 rows, and most GQA groups have no more.
inline constexpr int kNarrowWarps = 1, kWideWarps = 4;

template <class MathT, class FeaturesT, int kWarpsT, int kHeadSizeT>
struct Tiles {
  using Math = MathT;
  using Features = FeaturesT;
  using Element = typename Math::Element;
  using Scores = warp::Accumulator<kKeyTile>;

  static constexpr int kHeadSize = kHeadSizeT;
  static constexpr int kWarps = kWarpsT, kThreads = kWarps * warp::kThreads;
  static constexpr int kRows = kWarps * warp::kRows;

  // About 64 KB in flight for each multiprocessor is enough, and more is no faster.
  static constexpr int kStages = kWarps == kWideWarps || kHeadSize * sizeof(Element) < 256 ? 3 : 2;

  // Key heads at work on a multiprocessor, as the registers allow, and at most in one block.
  static constexpr int kResidentHeads = kWarps == kNarrowWarps ? 8 : kHeadSize > 128 ? 2 : 3;
  static constexpr int kMaxBlockHeads = kWarps == kNarrowWarps ? 4 : 1;

  // Of HeadStorage. The plan needs this to know how many blocks run at once.
  static constexpr int kHeadBytes = round_up<int>(
      (kRows + 2 * kStages * kKeyTile) * kHeadSize * sizeof(Element) + gpu::kRuns * sizeof(int64_t),
      mma::kStorageAlignment);
};

// A head smaller than its tile loads with zeros. Memory leaves time for the General branches.
template <class Math, class Features = General>
using Variants = std::conditional_t<
    std::is_same_v<typename Math::Element, float>,
    TypeList<Tiles<Math, Features, kNarrowWarps, 64>, Tiles<Math, Features, kNarrowWarps, 128>,
             Tiles<Math, Features, kNarrowWarps, 256>>,
    TypeList<Tiles<Math, Features, kNarrowWarps, 64>, Tiles<Math, Features, kNarrowWarps, 128>,
             Tiles<Math, Features, kNarrowWarps, 256>, Tiles<Math, Features, kWideWarps, 64>,
             Tiles<Math, Features, kWideWarps, 128>, Tiles<Math, Features, kWideWarps, 256>>>;

struct Params {
  Problem problem;
  ForwardBuffers buffers;
  SplitJobs split;
  PartialResults partials;
  int workers;
  int block_heads;  // which divides the key heads
  int run_size;     // of jobs
};

template <class Tiles>
struct HeadStorage;

// A block has the threads and the storage of `block_heads` key heads.
template <class Tiles>
struct Forward : Kernel<Params, HeadStorage<Tiles>, Tiles::kMaxBlockHeads * Tiles::kThreads,
                        Tiles::kResidentHeads / Tiles::kMaxBlockHeads> {};

}  // namespace jax_attn::decoding
