// The tiles of the portable serving kernel.
#pragma once

#include <type_traits>

#include "core/feature_sets.h"
#include "cuda/device/mma/config.h"
#include "cuda/device/serving/config.h"

namespace jax_attn::sm80 {

// Each of four warps holds 16 rows. A head smaller than its tile loads with zeros.
template <class MathT, int kHeadSizeT, class FeaturesT>
struct ServingTiles {
  using Math = MathT;
  using Element = typename Math::Element;
  using Features = FeaturesT;

  static constexpr int kHeadSize = kHeadSizeT, kValueSize = kHeadSize;
  static constexpr int kWarps = 4, kHeld = kWarps * warp::kRows;
  static constexpr int kRowBytes = kHeadSize * sizeof(Element);
  static constexpr int kStreamed = kRowBytes <= 256 ? 64 : 32;

  // A bound on ServingStorage, by which the plan knows how many blocks run at once.
  static constexpr int kSharedBytes = (kHeld + 4 * kStreamed) * kRowBytes + 1536;
  static constexpr int kMaxResidentBlocks = 2;
};

template <class Math, class Features = Serving>
using ServingVariants = std::conditional_t<
    std::is_same_v<typename Math::Element, float>,
    TypeList<ServingTiles<Math, 64, Features>, ServingTiles<Math, 128, Features>>,
    TypeList<ServingTiles<Math, 64, Features>, ServingTiles<Math, 128, Features>,
             ServingTiles<Math, 256, Features>>>;

template <class Tiles>
struct ServingStorage;

template <class Tiles>
struct Serve : Kernel<serving::Params, ServingStorage<Tiles>, Tiles::kWarps * warp::kThreads,
                      Tiles::kMaxResidentBlocks> {
  static constexpr bool kStartsEarly = true;
};

}  // namespace jax_attn::sm80
