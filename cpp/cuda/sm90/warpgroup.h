// Where a thread stands in a warp-specialised block: the producer's warpgroup, then the consumers'.
#pragma once

#include "cuda/ptx/thread.h"

namespace jax_attn::sm90 {

inline constexpr int kWarpThreads = 32;
inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kWarpgroupThreads = kWarpgroupWarps * kWarpThreads;

// The shape of one wgmma, less its width.
inline constexpr int kWarpgroupRows = 64;
inline constexpr int kWarpRows = kWarpgroupRows / kWarpgroupWarps;
inline constexpr int kStepDepth = 16;

JAX_ATTN_DEVICE int lane_index() { return ptx::thread_index() % kWarpThreads; }
JAX_ATTN_DEVICE int warp_in_group() { return ptx::thread_index() / kWarpThreads % kWarpgroupWarps; }
JAX_ATTN_DEVICE int warp_index() { return ptx::uniform(ptx::thread_index() / kWarpThreads); }
JAX_ATTN_DEVICE int warpgroup_index() {
  return ptx::uniform(ptx::thread_index() / kWarpgroupThreads);
}

}  // namespace jax_attn::sm90
