// Gives a work list the tables that patterns and packed sequences need.
//
// `Passes` enqueues a back end's instances of the kernels in gpu/work_tables.h.
#pragma once

#include <cstdint>

#include "gpu/host/work_count.h"
#include "gpu/host/workspace.h"
#include "gpu/work_tables.h"

namespace jax_attn::gpu {

// A row of the map that is made faster than its words could be summarised.
inline constexpr int kShortRowWords = 8;

// Of the mask or its summary, or all zeros.
inline const Broadcast& mask_shape(const Problem& problem) {
  return problem.blocks ? problem.blocks.shown.shape : problem.mask.shape;
}

inline bool differs_between_entries(const Problem& problem) {
  return problem.is_packed() || problem.query_segments || problem.has_lengths_or_bands() ||
         mask_shape(problem).batch > 1;
}

template <class Passes>
void fill_map(TableParams& params, Workspace& workspace, const Passes& passes) {
  const Problem& problem = params.problem;
  DeviceTables& tables = params.work.tables;
  const int64_t rows = int64_t{tables.batch} * tables.heads * params.work.schedule.tiles;
  params.streamed_tiles = ceil_div(problem.length(other(params.shape.side)), params.shape.streamed);
  tables.row_words = ceil_div(params.streamed_tiles, kWordBits);
  tables.map = workspace.take<MapWord>(rows * tables.row_words);
  tables.steps = workspace.take<int>(rows);

  if (problem.query_segments) {
    const int64_t tiles = int64_t{problem.batch} * params.summaries_per_entry();
    params.summaries = workspace.take<SegmentSummary>(tiles);
    passes.summarise(checked_work_count(ceil_div<int64_t>(tiles, kSummaryWarps)), params);
  }
  if (problem.has_fine_mask())
    return passes.map_mask(checked_work_count(rows * tables.row_words), params);

  // They only save time, and a program that was exported without room for them does without.
  const int64_t words = int64_t{problem.batch} * tables.row_words;
  if (problem.query_segments && tables.row_words > kShortRowWords &&
      workspace.has_room_for<SegmentSummary>(words)) {
    params.word_summaries = workspace.take<SegmentSummary>(words);
    passes.summarise_words(checked_work_count(words), params);
  }
  passes.map_segments(checked_work_count(rows), params);
}

template <class Passes>
WorkList with_tables(const Problem& problem, const WorkList& work, TileShape shape,
                     Workspace& workspace, const Passes& passes) {
  if (!problem.has_pattern() && !problem.is_packed()) return work;
  TableParams params{problem, work, shape};
  DeviceTables& tables = params.work.tables;
  tables.batch = differs_between_entries(problem) ? problem.batch : 1;
  tables.heads = greater(mask_shape(problem).heads, 1);
  const int64_t planes = int64_t{tables.batch} * tables.heads;
  tables.order = workspace.take<TilePlace>(planes * work.schedule.tiles);
  params.work.schedule.last_tile_first = false;
  if (problem.has_pattern()) fill_map(params, workspace, passes);
  passes.order(checked_work_count(planes * params.windows()), params);
  return params.work;
}

}  // namespace jax_attn::gpu
