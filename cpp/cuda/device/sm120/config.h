// FP8 for RTX 50 and RTX PRO 6000, on mma.sync and cp.async. Hopper can run it too.
#pragma once

#include "cuda/device/fp8/config.h"

namespace jax_attn::sm120 {

inline constexpr int kMaxSharedBytes = 99 * 1024;

// A warp holds 16 queries. Their scores and outputs leave registers for no more.
inline constexpr int kWarps = 8, kThreads = kWarps * warp::kThreads;
inline constexpr int kStages = 2;

JAX_ATTN_INLINE constexpr gpu::TileShape tile_shape() {
  return {Side::kQueries, kWarps * warp::kRows, fp8::kTileKeys};
}

template <int kHeadSize>
struct Params {
  fp8::Call<kHeadSize> call;
  gpu::WorkList work;
};

template <int kHeadSize>
struct Storage;

template <class Element, int kHeadSize>
struct Fp8Forward : Kernel<Params<kHeadSize>, Storage<kHeadSize>, kThreads, 1> {};

}  // namespace jax_attn::sm120
