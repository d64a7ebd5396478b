// Where a thread stands in a warp-specialised block: the producer's warpgroup, then the consumers'.
#pragma once

#include "cuda/warp/fragment.h"

namespace jax_attn::sm90 {

inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kWarpgroupThreads = kWarpgroupWarps * warp::kThreads;

// The shape of one wgmma, less its width. Each warp holds one fragment of the result.
inline constexpr int kWarpgroupRows = kWarpgroupWarps * warp::kRows;
inline constexpr int kStepDepth = 16;

JAX_ATTN_DEVICE int warp_first_row() {
  return ptx::thread_index() / warp::kThreads % kWarpgroupWarps * warp::kRows;
}

JAX_ATTN_DEVICE int warpgroup_index() {
  return ptx::uniform(ptx::thread_index() / kWarpgroupThreads);
}

}  // namespace jax_attn::sm90
