// How a persistent block gets its work: the producer claims it, plans it and tells the consumers.
#pragma once

#include <cstdint>

#include "core/schedule.h"
#include "cuda/ptx/memory.h"
#include "cuda/sm90/pipeline.h"

namespace jax_attn::sm90 {

// A block starts with the item of its own index, and takes the others in the schedule's order.
struct WorkSource {
  Schedule schedule;
  int* claimed;  // zero at launch; null when every item has a block of its own

  JAX_ATTN_DEVICE int first() const { return ptx::block_index(); }
  JAX_ATTN_DEVICE int claim_next() const {
    return ptx::block_count() + (claimed ? ptx::fetch_add(claimed, 1) : 0);
  }
};

// Consumers read a plan where it lies until they pop it, which spares their registers.
template <class Plan>
class WorkQueue {
 public:
  JAX_ATTN_DEVICE void initialise(int consumer_warps) { pipeline_.initialise(consumer_warps); }

  JAX_ATTN_DEVICE void push(uint32_t item, const Plan& plan) {
    pipeline_.acquire(item);
    slots_[pipeline_.stage(item)] = {plan, false};
    pipeline_.publish(item);
  }

  JAX_ATTN_DEVICE void close(uint32_t item) {
    pipeline_.acquire(item);
    slots_[pipeline_.stage(item)].closed = true;
    pipeline_.publish(item);
  }

  // Waits for the item, and says whether it is work or the end of the queue.
  JAX_ATTN_DEVICE bool has(uint32_t item) {
    pipeline_.wait(item);
    return !ptx::uniform(slots_[pipeline_.stage(item)].closed);
  }

  JAX_ATTN_DEVICE const Plan& operator[](uint32_t item) const {
    return slots_[pipeline_.stage(item)].plan;
  }

  JAX_ATTN_DEVICE void pop(uint32_t item) { pipeline_.release(item); }

 private:
  static constexpr int kSlots = 4;

  struct Slot {
    Plan plan;
    int closed;
  };

  Pipeline<kSlots> pipeline_;
  Slot slots_[kSlots];
};

}  // namespace jax_attn::sm90
