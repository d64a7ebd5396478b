// The frame of a warp-specialised persistent kernel, and its launch.
#pragma once

#include <cstdint>

#include "cuda/launch_context.h"
#include "cuda/ptx/cluster.h"
#include "cuda/ptx/memory.h"
#include "cuda/sm90/config.h"
#include "cuda/sm90/warpgroup.h"
#include "cuda/sm90/work_queue.h"

namespace jax_attn::sm90 {

struct NoHelpers {
  static constexpr int kWarps = 0;
};

// The producer is one thread. `Helper` is a job for some of the other warps of its warpgroup.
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
    if (own_warp == 0) {
      if (ptx::elect_one()) Producer(params, shared).run();
    } else if constexpr (Helper::kWarps > 0) {
      if (own_warp <= Helper::kWarps) Helper(params, shared, own_warp - 1).run();
    }
  } else {
    ptx::grow_registers<BlockRoles::kConsumerRegisters>();
    Consumer(params, shared, warpgroup - 1).run();
  }
}

inline int* take_cleared_count(cuda::LaunchContext& context) {
  int* const count = context.workspace.take<int>(1);
  cuda::fill_with_zeros(count, sizeof(int), context.stream);
  return count;
}

// With a count of claimed work, if the blocks need one.
inline WorkSource share_out(const gpu::WorkList& list, cuda::LaunchContext& context) {
  const bool has_one_wave = list.size() <= context.device.multiprocessors;
  return {list, has_one_wave ? nullptr : take_cleared_count(context)};
}

// One block a multiprocessor, or fewer if there is less work.
template <class BlockRoles, class Storage>
cuda::Grid persistent_grid(const WorkSource& work, const cuda::Device& device) {
  constexpr int kCluster = BlockRoles::kClusterBlocks;
  return {.blocks = lesser(work.list.size(), device.multiprocessors / kCluster) * kCluster,
          .threads = BlockRoles::kThreads,
          .shared_bytes = sizeof(Storage),
          .cluster_blocks = kCluster};
}

}  // namespace jax_attn::sm90
