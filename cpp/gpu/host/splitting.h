// Sets up the two ways in which the keys of a row are split between blocks, within the workspace.
//
// Both only save time, so they make do with less room than they would like, or with none.
#pragma once

#include <cstdint>
#include <optional>

#include "core/key_split.h"
#include "gpu/host/workspace.h"
#include "gpu/merge.h"
#include "gpu/split_kv.h"
#include "gpu/tail_rows.h"

namespace jax_attn::gpu {

inline int64_t partial_bytes(const Problem& problem, int64_t rows) {
  return Workspace::bytes_for<float>(rows * problem.value_head_size) +
         Workspace::bytes_for<LogSum>(rows);
}

// The most groups of `rows` partial results, up to `wanted`, that the workspace has room for.
inline int64_t partials_that_fit(const Workspace& workspace, const Problem& problem, int64_t rows,
                                 int64_t wanted) {
  const int64_t unpadded = rows * PartialResults::row_words(problem) * sizeof(float);
  int64_t count = lesser(wanted, workspace.bytes_left() / unpadded);
  while (partial_bytes(problem, count * rows) > workspace.bytes_left()) --count;
  return count;
}

inline PartialResults take_partials(Workspace& workspace, const Problem& problem, int64_t rows) {
  return {workspace.take<float>(rows * problem.value_head_size), workspace.take<LogSum>(rows)};
}

// The workers of a decoding kernel; see core/key_split.h.
struct SplitKv {
  SplitJobs split;
  PartialResults partials;
  int workers;

  // With room for under half of the `wanted` workers another kernel is faster. None takes pages.
  static std::optional<SplitKv> take(const Problem& problem, Jobs jobs, int wanted,
                                     Workspace& workspace) {
    const int64_t lists = problem.has_pattern() ? jobs.count : 0;
    const int64_t table_bytes = Workspace::bytes_for<Interval>(jobs.count) +
                                Workspace::bytes_for<int>(lists * (jobs.list_size + 1));
    if (!problem.pages && table_bytes > workspace.bytes_left()) return std::nullopt;

    SplitJobs split{jobs, problem.key_heads, workspace.take<Interval>(jobs.count)};
    if (lists > 0) {
      split.jobs.tile_counts = workspace.take<int>(lists * (jobs.list_size + 1));
      split.jobs.tile_lists = split.jobs.tile_counts + lists;
    }
    const int fitting = partials_that_fit(workspace, problem, split.partial_rows(1), wanted);
    if (!problem.pages && fitting < ceil_div(wanted, 2)) return std::nullopt;
    const int workers = greater(fitting, 1);
    return SplitKv{split, take_partials(workspace, problem, split.partial_rows(workers)), workers};
  }

  int run_size() const { return ceil_div(split.jobs.count, kRuns); }

  MergeParams<SplitJobs> merge(const Problem& problem, const ForwardBuffers& buffers) const {
    return {problem, buffers, partials, split,
            MergeShape::of(workers / split.jobs.count, problem.value_head_size)};
  }
};

// Among several waves of unequal items, the schedule already ends on the shortest.
inline bool may_split_tail(const WorkList& work, const Problem& problem, int workers) {
  const Visibility band = problem.static_visibility();
  const bool is_even =
      !problem.has_lengths_or_bands() && band.seen_by_all(band.live_rows()).size() == problem.keys;
  return !problem.reproducible && !work.tables.order && work.heads_per_item == 1 && workers > 0 &&
         (is_even || work.schedule.size() < workers);
}

inline constexpr int kMinKeysOfPart = 512;  // on average; fewer do not pay for their merge

inline bool has_keys_to_split(const Problem& problem) { return problem.keys >= 2 * kMinKeysOfPart; }

// Splits the last wave where that pays (core/tail_split.h), for a kernel of which the device holds
// `workers` blocks. Returns where the parts are to go, which take at most `max_rows`.
inline PartialResults split_tail(WorkList& work, const Problem& problem, TileShape shape,
                                 int workers, int64_t max_rows, Workspace& workspace) {
  if (!may_split_tail(work, problem, workers) || !has_keys_to_split(problem)) return {};

  const Visibility band = problem.static_visibility();
  const int64_t items =
      int64_t{problem.batch} * problem.query_heads * (problem.queries / shape.held + 2);
  const int64_t wanted = lesser(items * (problem.keys / kMinKeysOfPart), max_rows / shape.held);
  const int keys = band.seen_by_any({problem.queries - shape.held, problem.queries}).size();
  work.tail = TailSplit::choose(work.schedule.size(), ceil_div(keys, shape.streamed), workers,
                                partials_that_fit(workspace, problem, shape.held, wanted));
  return take_partials(workspace, problem, int64_t{work.tail.all_parts()} * shape.held);
}

inline MergeParams<TailRows> tail_merge(const WorkList& work, const Problem& problem,
                                        TileShape shape, const ForwardBuffers& buffers,
                                        PartialResults partials) {
  return {problem, buffers, partials, TailRows{work.schedule, work.tail, shape.held},
          MergeShape::of(work.tail.parts, problem.value_head_size)};
}

}  // namespace jax_attn::gpu
