// Where a thread stands in a warp-specialised block: the producer's warpgroup, then the consumers'.
#pragma once

#include "cuda/device/sm90/config.h"
#include "cuda/device/warp/fragment.h"

namespace jax_attn::sm90 {

JAX_ATTN_DEVICE int warp_first_row() {
  return ptx::thread_index() / warp::kThreads % kWarpgroupWarps * warp::kRows;
}

JAX_ATTN_DEVICE int warpgroup_index() {
  return ptx::uniform(ptx::thread_index() / kWarpgroupThreads);
}

}  // namespace jax_attn::sm90
