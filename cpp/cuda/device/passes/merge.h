// Merges the partial results of rows whose keys were split between blocks.
#pragma once

#include "cuda/device/passes/config.h"
#include "cuda/device/warp/global_rows.h"

namespace jax_attn::passes {

template <class Element, class Rows>
JAX_ATTN_DEVICE void run_kernel(Merge<Element, Rows>, const gpu::MergeParams<Rows>& params) {
  ptx::wait_for_previous_kernel();
  gpu::merge(
      params, ptx::shared_storage<gpu::MergeStorage>(), ptx::block_index(), ptx::thread_index(),
      [] { ptx::sync_block(); },
      [&](int64_t offset, const gpu::LaneChannels& out) {
        Element* const target = static_cast<Element*>(params.buffers.out) + offset;
        warp::store_pair(target, out.values[0], out.values[1]);
        warp::store_pair(target + 2, out.values[2], out.values[3]);
      });
}

}  // namespace jax_attn::passes
