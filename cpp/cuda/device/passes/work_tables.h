// The kernels that work out which tiles a launch visits.
#pragma once

#include "cuda/device/passes/config.h"
#include "cuda/device/passes/lanes.h"
#include "cuda/device/ptx/memory.h"

namespace jax_attn::passes {

JAX_ATTN_DEVICE void run_kernel(SummariseSegments, const gpu::TableParams& params) {
  gpu::summarise_segments<Lanes>(params);
}

JAX_ATTN_DEVICE void run_kernel(SummariseWords, const gpu::TableParams& params) {
  gpu::summarise_words<Lanes>(params);
}

JAX_ATTN_DEVICE void run_kernel(MapSegments, const gpu::TableParams& params) {
  gpu::map_segments<Lanes>(params);
}

JAX_ATTN_DEVICE void run_kernel(MapMask, const gpu::TableParams& params) {
  gpu::map_mask<Lanes>(params, ptx::shared_storage<gpu::MapStorage>());
}

JAX_ATTN_DEVICE void run_kernel(OrderTiles, const gpu::TableParams& params) {
  gpu::order_tiles<Lanes>(params, ptx::shared_storage<gpu::OrderStorage>());
}

JAX_ATTN_DEVICE void run_kernel(ListTiles, const gpu::ListParams& params) {
  gpu::list_tiles<Lanes>(params, ptx::shared_storage<gpu::ListStorage>());
}

}  // namespace jax_attn::passes
