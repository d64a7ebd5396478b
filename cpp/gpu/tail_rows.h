// The rows of a kernel's split last wave (core/tail_split.h), as a merge asks for them.
#pragma once

#include "core/partial_results.h"
#include "gpu/work_list.h"

namespace jax_attn::gpu {

struct TailRows {
  Schedule schedule;
  TailSplit tail;
  int held;  // rows of an item

  struct Row {
    const TailRows& rows;
    ResultRow result;
    bool exists;
    int index;

    JAX_ATTN_INLINE int parts() const { return exists ? rows.tail.parts : 0; }
    JAX_ATTN_INLINE int partial_row(int part) const { return part * rows.size() + index; }
  };

  JAX_ATTN_INLINE int size() const { return tail.items * held; }

  template <Side kHeld = Side::kQueries>
  JAX_ATTN_INLINE Row row(const Problem& problem, int index) const {
    const WorkItem item = schedule[tail.first_item + index / held];
    const HeldTile tile = TileSlots{problem, kHeld, held}.tile_at(item.batch, {0, item.tile});
    const int position = tile.rows.begin + index % held;
    return {*this,
            {item.batch, position, item.head},
            0 <= position && position < problem.length(kHeld),
            index};
  }
};

}  // namespace jax_attn::gpu
