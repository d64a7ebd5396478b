// How a persistent block gets its work: the producer claims it, plans it and tells the consumers.
#pragma once

#include <cstdint>

#include "cuda/ptx/memory.h"
#include "cuda/sm90/config.h"
#include "cuda/sm90/pipeline.h"
#include "gpu/work_list.h"

namespace jax_attn::sm90 {

// A block starts with the item of its own index, and takes the others in the list's order.
struct WorkSource {
  gpu::WorkList list;
  int* claimed;  // zero at launch; null when every item has a block of its own

  JAX_ATTN_DEVICE int first() const { return ptx::block_index(); }
  JAX_ATTN_DEVICE int claim_next() const {
    return ptx::block_count() + (claimed ? ptx::fetch_add(claimed, 1) : 0);
  }
};

// Consumers read a plan where it lies until they pop it, which spares their registers.
class WorkQueue {
 public:
  JAX_ATTN_DEVICE void initialise(int consumer_warps) { pipeline_.initialise(consumer_warps); }

  // Producer: passes on all the work that it can claim, and calls `feed(plan)` after each item.
  template <class Tiles, class Feed>
  JAX_ATTN_DEVICE void fill(const Problem& problem, const WorkSource& work, Feed feed) {
    uint32_t item = 0;
    const gpu::WorkList& list = work.list;
    const int size = Tiles::kSplitsTail ? list.size() : list.schedule.size();
    for (int index = work.first(); index < size; index = work.claim_next()) {
      const gpu::Plan plan = Tiles::kSplitsTail
                                 ? list.plan_or_part<false>(problem, shape_of<Tiles>(), index)
                                 : list.plan<kMayHaveMap<Tiles>>(problem, shape_of<Tiles>(), index);
      if (!plan.exists(Tiles::kSide)) continue;
      const gpu::Plan& stored = push(item, plan);
      ++item;
      // A map leaves it no registers for the plan, and nor do the widest tiles' many panels.
      constexpr bool kIsWide = Tiles::kSide == Side::kKeys && Tiles::kHeadSize > 128;
      feed(kMayHaveMap<Tiles> || kIsWide ? stored : plan);
    }
    close(item);
  }

  // Producer: the plan stays where it is returned until the producer's next.
  JAX_ATTN_DEVICE const gpu::Plan& push(uint32_t item, const gpu::Plan& plan) {
    Slot& slot = acquire(item);
    slot = {plan, false};
    pipeline_.publish(item);
    return slot.plan;
  }

  JAX_ATTN_DEVICE void close(uint32_t item) {
    acquire(item).closed = true;
    pipeline_.publish(item);
  }

  // Consumer: waits for the item, and says whether it is work or the end of the queue.
  JAX_ATTN_DEVICE bool has(uint32_t item) {
    pipeline_.wait(item);
    return !ptx::uniform(slots_[pipeline_.stage(item)].closed);
  }

  JAX_ATTN_DEVICE const gpu::Plan& operator[](uint32_t item) const {
    return slots_[pipeline_.stage(item)].plan;
  }

  JAX_ATTN_DEVICE void pop(uint32_t item) { pipeline_.release(item); }

 private:
  static constexpr int kSlots = 4;

  struct alignas(16) Slot {
    gpu::Plan plan;
    int closed;
  };

  JAX_ATTN_DEVICE Slot& acquire(uint32_t item) {
    pipeline_.acquire(item);
    return slots_[pipeline_.stage(item)];
  }

  Pipeline<kSlots> pipeline_;
  Slot slots_[kSlots];
};

}  // namespace jax_attn::sm90
