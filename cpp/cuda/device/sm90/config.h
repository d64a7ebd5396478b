// What the Hopper kernels have in common. Each has its own tiles in its folder's config.h.
#pragma once

#include "core/feature_sets.h"
#include "core/sequence.h"
#include "cuda/device/kernel.h"
#include "cuda/device/tensor_map.h"
#include "cuda/device/tma/sizes.h"
#include "gpu/work_list.h"

namespace jax_attn::sm90 {

using namespace tma;

inline constexpr int kMaxSharedBytes = 227 * 1024;

inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kWarpgroupThreads = kWarpgroupWarps * warp::kThreads;

// The shape of one wgmma, less its width. Each warp holds one fragment of the result.
inline constexpr int kWarpgroupRows = kWarpgroupWarps * warp::kRows;
inline constexpr int kStepDepth = 16;

// A block of one producer warpgroup, which gives its registers away, and the consumers.
template <int kConsumerCount, int kClusterBlocksT = 1>
struct Roles {
  static_assert(kConsumerCount == 2 || kConsumerCount == 3, "the registers are shared out by hand");

  static constexpr int kConsumers = kConsumerCount, kClusterBlocks = kClusterBlocksT;
  static constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
  static constexpr int kThreads = (1 + kConsumers) * kWarpgroupThreads;
  static constexpr int kProducerRegisters = kConsumers == 2 ? 24 : 32;
  static constexpr int kConsumerRegisters = kConsumers == 2 ? 240 : 160;
  static constexpr bool kProducerIsOneThread = true;  // or else all four warps
};

// What all tiles have unless they say otherwise.
template <int kHeadSizeT, int kValueSizeT = kHeadSizeT>
struct Heads {
  static constexpr int kHeadSize = kHeadSizeT, kValueSize = kValueSizeT;
  static constexpr Side kSide = Side::kQueries;  // that is held
  static constexpr int kClusterBlocks = 1;
  static constexpr int kBlockHeads = 1;  // that share the held rows of a block
  static constexpr bool kStagesBias = false, kCentresKeys = false, kTakesWholeHeads = false;
};

// Tiles, with the features that a kernel is compiled for. A head smaller than its tile is filled
// with zeros by TMA.
template <class Tiles, class FeaturesT = Plain>
struct Variant : Tiles {
  using Features = FeaturesT;
  static constexpr bool kMayHaveMap = Features::may_have(kPattern | kMaskFunction);
  static constexpr bool kSplitsTail = false;

  JAX_ATTN_INLINE static constexpr gpu::TileShape shape() {
    return {Tiles::kSide, Tiles::kHeld / Tiles::kBlockHeads, Tiles::kStreamed};
  }
};

// A kernel that also takes parts of items. Its end costs every item a little more.
template <class Whole>
struct Splitting : Whole {
  static constexpr bool kSplitsTail = true;
};

// What the backward pass reads of one side: queries with dO, or keys with values.
struct SideMaps {
  TensorMap for_scores;
  TensorMap for_weights;  // for their gradient, dP = dO V'
};

// One block fills a multiprocessor, and stays there until the work is done.
template <class Params, class Storage, class BlockRoles>
using PersistentKernel =
    Kernel<Params, Storage, BlockRoles::kThreads, 1, BlockRoles::kClusterBlocks>;

}  // namespace jax_attn::sm90
