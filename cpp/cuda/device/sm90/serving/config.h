// The Hopper serving kernel: the forward kernel's main loop, on the tasks of core/requests.h and
// with a producer that reads any cache. docs/architecture.md explains it.
#pragma once

#include "cuda/device/serving/config.h"
#include "cuda/device/sm90/config.h"

namespace jax_attn::sm90 {

inline constexpr int kServingBlockRows = 2 * kWarpgroupRows;

template <int kClusterBlocks, int kProducerRegistersT>
struct ServingRoles : Roles<2, kClusterBlocks> {
  static constexpr bool kProducerIsOneThread = false;
  static constexpr int kProducerRegisters = kProducerRegistersT;
  static constexpr int kConsumerRegisters = (504 - kProducerRegisters) / 2;
};

// Only the variants that convert can read a quantised cache.
template <int kHeadSizeT, class FeaturesT, bool kConvertsT>
struct ServingTiles : Heads<kHeadSizeT> {
  using Features = FeaturesT;
  static constexpr bool kConverts = kConvertsT;
  static constexpr int kStreamed = kHeadSizeT <= 128 ? 128 : 64;

  // Converting a tile takes longer than multiplying it. So two blocks form a cluster, which holds
  // twice the rows, and each converts half of a tile for both.
  static constexpr int kClusterBlocks = kConverts && kHeadSizeT <= 128 ? 2 : 1;
  static constexpr int kHeld = kClusterBlocks * kServingBlockRows;

  // The producer takes many registers. With the queries in those that are left, a softmax would
  // have none to begin beside the values' product.
  static constexpr bool kQueryInRegisters = false;
  using BlockRoles = ServingRoles<kClusterBlocks, kHeadSizeT == 256 ? 56 : kConverts ? 88 : 72>;

  // As many as fit. Quantised slabs, so many for each producer warp, take the room of one stage.
  static constexpr int kStages = kHeadSizeT == 256 ? 2 : (kHeadSizeT == 128 ? 3 : 4) - kConverts;
  static constexpr int kStagedSlabs = kHeadSizeT == 256 ? 1 : 3;
};

// A call takes the first that fits it.
using ServingVariants =
    TypeList<ServingTiles<64, Drafting, false>, ServingTiles<128, Drafting, false>,
             ServingTiles<128, Serving, false>, ServingTiles<256, Serving, false>,
             ServingTiles<64, Drafting, true>, ServingTiles<128, Drafting, true>,
             ServingTiles<128, Serving, true>, ServingTiles<256, Serving, true>>;

using PerCallServingVariants =
    TypeList<ServingTiles<64, PerCall, false>, ServingTiles<128, PerCall, false>,
             ServingTiles<256, PerCall, false>, ServingTiles<64, PerCall, true>,
             ServingTiles<128, PerCall, true>, ServingTiles<256, PerCall, true>>;

struct ServingParams {
  // Each has the whole array as one sequence, and boxes of Pages::kSizeMultiple tokens.
  TensorMap maps[serving::kSides];
  serving::Params common;
};

template <class Element, class Tiles>
struct ServingStorage;

template <class Element, class Tiles>
struct Serve
    : PersistentKernel<ServingParams, ServingStorage<Element, Tiles>, typename Tiles::BlockRoles> {
  static constexpr bool kStartsEarly = true;
};

}  // namespace jax_attn::sm90
