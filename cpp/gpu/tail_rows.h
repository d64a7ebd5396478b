// Whether the last wave of a forward kernel is split, and its rows as a merge asks for them.
#pragma once

#include "core/partial_results.h"
#include "gpu/merge.h"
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

  JAX_ATTN_INLINE Row row(const Problem& problem, int index) const {
    const WorkItem item = schedule[tail.first_item + index / held];
    const HeldTile tile =
        TileSlots{problem, Side::kQueries, held}.tile_at(item.batch, {0, item.tile});
    const int query = tile.rows.begin + index % held;
    return {*this, {item.batch, query, item.head}, 0 <= query && query < problem.queries, index};
  }
};

// Splits where that pays, for a kernel of which the device holds `workers` blocks. Returns where
// the parts are to go.
inline PartialResults split_tail(WorkList& work, const Problem& problem, TileShape shape,
                                 int workers, Workspace& workspace) {
  // Among several waves of unequal items, the schedule already ends on the shortest.
  const Visibility band = problem.static_visibility();
  const bool is_even = !problem.bands && !problem.query_lengths && !problem.key_lengths &&
                       band.seen_by_all(band.live_rows()).size() == problem.keys;
  if (problem.reproducible || work.tables.order || work.heads_per_item > 1 || workers == 0 ||
      !(is_even || work.schedule.size() < workers)) {
    return {};
  }
  const int keys = band.seen_by_any({problem.queries - shape.held, problem.queries}).size();
  // A persistent kernel still has its counter to take.
  const int64_t room =
      workspace.words_left(/*pieces=*/3) / shape.held / PartialResults::row_words(problem);
  work.tail =
      TailSplit::choose(work.schedule.size(), ceil_div(keys, shape.streamed), workers, room);
  return take_partials(workspace, problem, int64_t{work.tail.all_parts()} * shape.held);
}

inline MergeParams<TailRows> tail_merge(const WorkList& work, const Problem& problem,
                                        TileShape shape, const ForwardBuffers& buffers,
                                        PartialResults partials) {
  return {problem, buffers, partials, TailRows{work.schedule, work.tail, shape.held},
          MergeShape::of(work.tail.parts, problem.value_head_size)};
}

}  // namespace jax_attn::gpu
