// The Hopper serving kernel: the forward kernel's main loop, on the tasks of core/requests.h and
// with a producer that reads any cache. docs/architecture.md explains it.
#pragma once

#include "cuda/device/serving/config.h"
#include "cuda/device/sm90/config.h"

namespace jax_attn::sm90 {

struct ServingRoles : Roles<2> {
  static constexpr bool kProducerIsOneThread = false;
  static constexpr int kProducerRegisters = 56, kConsumerRegisters = 224;
};

// Only the variants that convert can read a quantised cache.
template <int kHeadSizeT, class FeaturesT, bool kConvertsT>
struct ServingTiles : Heads<kHeadSizeT> {
  using Features = FeaturesT;
  static constexpr bool kConverts = kConvertsT;
  static constexpr bool kQueryInRegisters = kHeadSizeT <= 128 && !Features::may_have(kSoftCap);
  static constexpr int kHeld = 2 * kWarpgroupRows, kStreamed = kHeadSizeT <= 128 ? 128 : 64;

  // As many as fit. Quantised slabs, so many for each producer warp, take the room of one stage.
  static constexpr int kStages = kHeadSizeT == 256 ? 2 : (kHeadSizeT == 128 ? 3 : 4) - kConverts;
  static constexpr int kStagedSlabs = (kQueryInRegisters ? 512 : 256) / kHeadSizeT;
};

// A call takes the first that fits it.
using ServingVariants =
    TypeList<ServingTiles<64, Drafting, false>, ServingTiles<128, Drafting, false>,
             ServingTiles<128, Serving, false>, ServingTiles<256, Serving, false>,
             ServingTiles<64, Drafting, true>, ServingTiles<128, Drafting, true>,
             ServingTiles<128, Serving, true>, ServingTiles<256, Serving, true>>;

struct ServingParams {
  // Each has the whole array as one sequence, and boxes of Pages::kSizeMultiple tokens.
  TensorMap maps[serving::kSides];
  serving::Params common;
};

template <class Element, class Tiles>
struct ServingStorage;

template <class Element, class Tiles>
struct Serve : PersistentKernel<ServingParams, ServingStorage<Element, Tiles>, ServingRoles> {
  static constexpr bool kStartsEarly = true;
};

}  // namespace jax_attn::sm90
