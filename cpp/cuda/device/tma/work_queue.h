// How a persistent block gets its work: the producer claims it, makes it a task and tells the
// consumers.
#pragma once

#include <cstdint>

#include "cuda/device/ptx/memory.h"
#include "cuda/device/tma/pipeline.h"
#include "gpu/work_list.h"

namespace jax_attn::tma {

// Consumers read a task where it lies until they pop it, which spares their registers.
template <class Task, int kSlots>
class TaskQueue {
 public:
  JAX_ATTN_DEVICE void initialise(int consumer_warps) { pipeline_.initialise(consumer_warps); }

  // Producer: the task stays where it is returned until the producer's next.
  JAX_ATTN_DEVICE const Task& push(uint32_t item, const Task& task) {
    Slot& slot = acquire(item);
    slot = {task, false};
    pipeline_.publish(item);
    return slot.task;
  }

  // The same for one that is too large for the producer's registers, which `fill` writes in place.
  template <class Fill>
  JAX_ATTN_DEVICE const Task& emplace(uint32_t item, Fill fill) {
    Slot& slot = acquire(item);
    fill(slot.task), slot.closed = false;
    pipeline_.publish(item);
    return slot.task;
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

  JAX_ATTN_DEVICE const Task& operator[](uint32_t item) const {
    return slots_[pipeline_.stage(item)].task;
  }

  JAX_ATTN_DEVICE void pop(uint32_t item) { pipeline_.release(item); }

 private:
  struct alignas(16) Slot {
    Task task;
    int closed;
  };

  JAX_ATTN_DEVICE Slot& acquire(uint32_t item) {
    pipeline_.acquire(item);
    return slots_[pipeline_.stage(item)];
  }

  Pipeline<kSlots> pipeline_;
  Slot slots_[kSlots];
};

// The queue of a kernel whose work is a gpu::WorkList.
class WorkQueue : public TaskQueue<gpu::Task, 4> {
 public:
  // Producer: passes on all the work that it can claim, and calls `load_tiles(task)` after each
  // item.
  template <class Tiles, class LoadTiles>
  JAX_ATTN_DEVICE void fill(const Problem& problem, const gpu::WorkSource& work,
                            LoadTiles load_tiles) {
    uint32_t item = 0;
    const gpu::WorkList& list = work.list;
    const int size = Tiles::kSplitsTail ? list.size() : list.schedule.size();
    const int run = run_of<Tiles>(list);
    for (int index = ptx::block_index() * run; index < size;
         index = (index + 1) % run ? index + 1 : claim_next(work) * run) {
      gpu::Task task = Tiles::kSplitsTail
                           ? list.task_or_part<false>(problem, Tiles::shape(), index)
                           : list.task<Tiles::kMayHaveMap>(problem, Tiles::shape(), index);
      if (!task.exists(Tiles::kSide)) continue;
      // Heads that share a block take each step together.
      if constexpr (requires { Tiles::kBlockHeads; }) task.steps /= Tiles::kBlockHeads;
      const gpu::Task& stored = push(item, task);
      ++item;
      // With a map, or with the many panels of the widest tiles, the producer has no registers for
      // the task, and reads it from the queue.
      constexpr bool kIsWide = Tiles::kSide == Side::kKeys && Tiles::kHeadSize > 128;
      load_tiles(Tiles::kMayHaveMap || kIsWide ? stored : task);
    }
    close(item);
  }

 private:
  // The items that are claimed at once.
  template <class Tiles>
  JAX_ATTN_DEVICE static int run_of(const gpu::WorkList& list) {
    if constexpr (requires { requires Tiles::kTakesWholeHeads; }) return list.schedule.tiles;
    return 1;
  }

  JAX_ATTN_DEVICE static int claim_next(const gpu::WorkSource& work) {
    return ptx::block_count() + (work.claimed ? ptx::fetch_add(work.claimed, 1) : 0);
  }
};

}  // namespace jax_attn::tma
