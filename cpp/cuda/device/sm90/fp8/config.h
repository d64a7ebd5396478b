// The tiles and parameters of the Hopper forward kernel in FP8.
#pragma once

#include <type_traits>

#include "cuda/device/fp8/config.h"
#include "cuda/device/sm90/config.h"

namespace jax_attn::sm90 {

// In FP8 the exponentials take as long as the products at every head size, hence three consumers.
template <int kHeadSize>
struct Fp8Tiles : Heads<kHeadSize> {
  static constexpr int kHeld = 192, kStreamed = fp8::kTileKeys, kStages = kHeadSize == 64 ? 4 : 3;
  static constexpr bool kQueryInRegisters = kHeadSize == 64;
  // Of a thread's 32. The next warp needs time to get going, so it is signalled before the end.
  static constexpr int kColumnsInTurn = 24;
  // At worst a sum loses 0.2% for each tile in it. A promotion costs as much as a third of a tile.
  static constexpr int kTilesBetweenPromotions = 7;
};

using Fp8Features = TypeList<Plain, Patterned>;

template <int kHeadSize, class Features>
using Fp8Variant =
    std::conditional_t<std::is_same_v<Features, Plain>, Splitting<Variant<Fp8Tiles<kHeadSize>>>,
                       Variant<Fp8Tiles<kHeadSize>, Features>>;

template <class Tiles>
using Fp8Roles = Roles<Tiles::kHeld / kWarpgroupRows>;

template <int kHeadSize>
struct Fp8Params {
  TensorMap queries;  // to prefetch them
  fp8::Call<kHeadSize> call;
  gpu::WorkSource work;
};

template <class Tiles>
struct Fp8Storage;

template <class Element, int kHeadSize, class Features>
struct Fp8Forward
    : PersistentKernel<Fp8Params<kHeadSize>, Fp8Storage<Fp8Variant<kHeadSize, Features>>,
                       Fp8Roles<Fp8Variant<kHeadSize, Features>>> {};

}  // namespace jax_attn::sm90
