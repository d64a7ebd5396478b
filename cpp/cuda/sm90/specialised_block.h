// The frame of a warp-specialised persistent kernel, and its launch.
#pragma once

#include <cstdint>

#include "cuda/ptx/memory.h"
#include "cuda/runtime.h"
#include "cuda/sm90/config.h"
#include "cuda/sm90/warpgroup.h"
#include "cuda/sm90/work_queue.h"

namespace jax_attn::sm90 {

template <class BlockRoles, class Producer, class Consumer, class Params>
JAX_ATTN_DEVICE void run_specialised_block(const Params& params) {
  using Storage = typename Producer::Storage;
  static_assert(sizeof(Storage) <= kMaxSharedBytes, "the tiles must fit in shared memory");

  Storage& shared = ptx::shared_storage<Storage>();
  if (ptx::thread_index() == 0) {
    shared.initialise();
    ptx::fence_async_proxy();
  }
  ptx::sync_block();

  const int warpgroup = warpgroup_index();
  if (warpgroup == 0) {
    ptx::shrink_registers<BlockRoles::kProducerRegisters>();
    if (warp_index() == 0 && ptx::elect_one()) Producer(params, shared).run();
  } else {
    ptx::grow_registers<BlockRoles::kConsumerRegisters>();
    Consumer(params, shared, warpgroup - 1).run();
  }
}

// What a section of the schedule may hold. L2 is two halves that each keep their own copy of what
// both read, and the streams that pass through once need room too.
inline int64_t section_bytes(const cuda::Device& device) { return device.l2_bytes / 4; }

// One block a multiprocessor, or fewer if there is less work.
template <class BlockRoles, class Storage>
cuda::Grid persistent_grid(const Schedule& schedule, const cuda::Device& device) {
  return {lesser(schedule.size(), device.multiprocessors), BlockRoles::kThreads, sizeof(Storage)};
}

}  // namespace jax_attn::sm90
