// Finds, without looking at every id, the stretch of the streamed side that a held tile can meet.
#pragma once

#include <cstdint>

#include "core/coverage.h"

namespace jax_attn::cpu {

// Summaries of the streamed side's segment ids, over blocks of two sizes.
struct SegmentIndex {
  static constexpr int kLevels = 2, kBlockSizes[kLevels] = {16384, 256};

  Side side;                                   // that is streamed
  const SegmentSummary* levels[kLevels] = {};  // (batch, blocks), or null without segment ids

  JAX_ATTN_INLINE int blocks(const Problem& problem, int level) const {
    return ceil_div(problem.length(side), kBlockSizes[level]);
  }

  // What is left of the positions that `held` has in its band, once both ends have lost the blocks
  // that share no id with it.
  JAX_ATTN_INLINE Interval seen_by(const Problem& problem, const Sequence& sequence,
                                   Interval held) const {
    Interval seen = sequence.with_rows(other(side)).seen_by_any(held);
    if (!problem.query_segments) return seen;
    const SegmentSummary own = SegmentSummary::over(problem.segments(sequence, other(side)), held);
    for (int level = 0; level < kLevels; ++level) {
      const int size = kBlockSizes[level];
      const SegmentSummary* const entry =
          levels[level] + int64_t{sequence.batch} * blocks(problem, level);
      while (!seen.empty() && !own.against(entry[seen.begin / size]).shown)
        seen.begin = (seen.begin / size + 1) * size;
      while (!seen.empty() && !own.against(entry[(seen.end - 1) / size]).shown)
        seen.end = (seen.end - 1) / size * size;
    }
    return seen.empty() ? Interval{} : seen;
  }
};

}  // namespace jax_attn::cpu
