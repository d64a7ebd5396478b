// The frame of a warp-specialised persistent kernel.
#pragma once

#include <cstdint>

#include "cuda/device/ptx/cluster.h"
#include "cuda/device/ptx/memory.h"
#include "cuda/device/sm90/config.h"
#include "cuda/device/sm90/warpgroup.h"
#include "cuda/device/tma/work_queue.h"

namespace jax_attn::sm90 {

struct NoHelpers {
  static constexpr int kWarps = 0;
};

// If the producer is one thread, `Helper` is a job for some of the other warps of its warpgroup.
template <class BlockRoles, class Producer, class Consumer, class Helper = NoHelpers, class Params>
JAX_ATTN_DEVICE void run_specialised_block(const Params& params) {
  using Storage = typename Producer::Storage;
  static_assert(sizeof(Storage) <= kMaxSharedBytes, "the tiles must fit in shared memory");

  Storage& shared = ptx::shared_storage<Storage>();
  if (ptx::thread_index() == 0) {
    shared.initialise();
    ptx::fence_async_proxy();
  }
  BlockRoles::kClusterBlocks > 1 ? ptx::sync_cluster() : ptx::sync_block();

  const int warpgroup = warpgroup_index();
  if (warpgroup == 0) {
    ptx::shrink_registers<BlockRoles::kProducerRegisters>();
    const int own_warp = warp::index();
    if constexpr (!BlockRoles::kProducerIsOneThread) {
      Producer(params, shared, own_warp).run();
    } else if (own_warp == 0) {
      if (ptx::elect_one()) Producer(params, shared).run();
    } else if constexpr (Helper::kWarps > 0) {
      if (own_warp <= Helper::kWarps) Helper(params, shared, own_warp - 1).run();
    }
  } else {
    ptx::grow_registers<BlockRoles::kConsumerRegisters>();
    Consumer(params, shared, warpgroup - 1).run();
  }
}

}  // namespace jax_attn::sm90
