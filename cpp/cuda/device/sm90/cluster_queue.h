// How a persistent cluster gets its work: one of its producers claims an item, and tells everyone.
//
// Items take equally long, but multiprocessors differ by a percent or two. With shares fixed in
// advance, those that read the same tiles would drift further apart than L2 remembers.
#pragma once

#include <cstdint>

#include "cuda/device/ptx/cluster.h"

namespace jax_attn::sm90 {

// Nobody releases a slot. There must be more of them than a producer can be items ahead.
template <int kClusterBlocks, int kSlots>
class ClusterQueue {
 public:
  JAX_ATTN_DEVICE static int rank() { return ptx::block_index() % kClusterBlocks; }

  JAX_ATTN_DEVICE void initialise() {
    for (ptx::Mbarrier& barrier : filled_) ptx::mbarrier_init(barrier, 1);
  }

  // By the producer of every block, before anyone can have the cluster's `sequence`-th item.
  // That of the rank `claimer` calls `claim()` for it.
  template <class Claim>
  JAX_ATTN_DEVICE void request(uint32_t sequence, int claimer, Claim claim) {
    const int slot = sequence % kSlots;
    ptx::mbarrier_arrive_expecting(filled_[slot], sizeof(int));
    if (rank() != claimer) return;
    const int item = claim();
    for (int other = 0; other < kClusterBlocks; ++other) {
      ptx::store_async_at(items_[slot], item, filled_[slot], other);
    }
  }

  // For items that are numbered by a counter, which is zero at launch.
  JAX_ATTN_DEVICE void request(uint32_t sequence, int* claimed) {
    request(sequence, 0, [&] { return ptx::fetch_add(claimed, 1); });
  }

  JAX_ATTN_DEVICE int await(uint32_t sequence) {
    ptx::mbarrier_wait(filled_[sequence % kSlots], sequence / kSlots % 2);
    return ptx::load_shared(&items_[sequence % kSlots]);
  }

 private:
  ptx::Mbarrier filled_[kSlots];
  int items_[kSlots];
};

}  // namespace jax_attn::sm90
