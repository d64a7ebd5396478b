// A ring of shared-memory stages between one producer thread and the consumer warps.
#pragma once

#include <cstdint>

#include "cuda/device/ptx/cluster.h"
#include "cuda/device/ptx/mbarrier.h"
#include "cuda/device/warp/lanes.h"

namespace jax_attn::tma {

// One arrival for the whole warp, after everything that its lanes did before.
JAX_ATTN_DEVICE void arrive_as_warp(ptx::Mbarrier& barrier) {
  ptx::sync_warp();
  if (ptx::elect_one()) ptx::mbarrier_arrive(barrier);
}

// Both sides number the items that pass through; an item's number gives its stage and its phase.
template <int kStages>
class Pipeline {
 public:
  JAX_ATTN_DEVICE static int stage(uint32_t item) { return item % kStages; }

  JAX_ATTN_DEVICE void initialise(int consumers, int producers = 1) {
    for (int index = 0; index < kStages; ++index) {
      ptx::mbarrier_init(full_[index], producers);
      ptx::mbarrier_init(empty_[index], consumers);
    }
  }

  // Producer: waits until the item's stage is free.
  JAX_ATTN_DEVICE void acquire(uint32_t item) {
    ptx::mbarrier_wait(empty_[stage(item)], parity(item) ^ 1);
  }

  // The same before a copy into a stage that the consumers read with loads of their own. A load may
  // still be queued, behind stores to global memory, when its warp's release arrives.
  JAX_ATTN_DEVICE void acquire_after_loads(uint32_t item) {
    acquire(item);
    ptx::fence_async_proxy();
  }

  // Producer: hands over an item that it wrote itself.
  JAX_ATTN_DEVICE void publish(uint32_t item) { ptx::mbarrier_arrive(full_[stage(item)]); }

  // Producer: hands over an item once `bytes` of copies have landed on the barrier that it returns.
  JAX_ATTN_DEVICE ptx::Mbarrier& publish_copies(uint32_t item, int bytes) {
    ptx::mbarrier_arrive_expecting(full_[stage(item)], bytes);
    return full_[stage(item)];
  }

  // Consumer: waits until the item is there.
  JAX_ATTN_DEVICE void wait(uint32_t item) { ptx::mbarrier_wait(full_[stage(item)], parity(item)); }

  // Consumer: this warp is done with the item.
  JAX_ATTN_DEVICE void release(uint32_t item) { arrive_as_warp(empty_[stage(item)]); }

  // The same without a branch, which would hide from ptxas that the warp stays converged.
  JAX_ATTN_DEVICE void release_if(bool is_done, uint32_t item) {
    ptx::sync_warp();
    if (ptx::elect_one() && is_done) ptx::mbarrier_arrive(empty_[stage(item)]);
  }

  // The same for every producer of a cluster, where each may write to the stages of all.
  template <int kClusterBlocks>
  JAX_ATTN_DEVICE void release_in_cluster(uint32_t item) {
    ptx::sync_warp();
    if (warp::lane() < kClusterBlocks) ptx::mbarrier_arrive_at(empty_[stage(item)], warp::lane());
  }

  // Producer: waits until all items before `end` are released.
  JAX_ATTN_DEVICE void drain(uint32_t end) {
    for (int index = 0; index < kStages; ++index) acquire(end + index);
  }

  // For arrivals of other kinds, such as those of Blackwell's tensor cores.
  JAX_ATTN_DEVICE ptx::Mbarrier& full(uint32_t item) { return full_[stage(item)]; }
  JAX_ATTN_DEVICE ptx::Mbarrier& empty(uint32_t item) { return empty_[stage(item)]; }

 private:
  JAX_ATTN_DEVICE static uint32_t parity(uint32_t item) { return item / kStages % 2; }

  ptx::Mbarrier full_[kStages];
  ptx::Mbarrier empty_[kStages];
};

}  // namespace jax_attn::tma
