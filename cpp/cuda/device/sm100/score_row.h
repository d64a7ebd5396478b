// Which of 32 streamed positions a thread's held one sees, one bit each.
#pragma once

#include <cstdint>

#include "core/score_hook.h"
#include "cuda/device/sm100/block.h"
#include "gpu/tile_stream.h"

namespace jax_attn::sm100 {

// Each lane loads one of the ids, and there is a vote for each id that the warp's own rows have.
// Positions before the sequence take its first id; the band hides them.
JAX_ATTN_DEVICE uint32_t in_own_segment(const Problem& problem, const Sequence& sequence, Side side,
                                        int row, int first) {
  const int32_t own = ptx::load_global(problem.segments(sequence, side) + greater(row, 0));
  const int32_t streamed =
      ptx::load_global(problem.segments(sequence, other(side)) + greater(first + warp::lane(), 0));
  uint32_t bits = 0;
  for (uint32_t lanes_left = ~0u; lanes_left != 0;) {
    const int32_t id = ptx::shuffle(own, warp::kThreads - 1 - leading_zeros(lanes_left));
    const uint32_t matches = ptx::ballot(streamed == id);
    if (own == id) bits = matches;
    lanes_left &= ~ptx::ballot(own == id);
  }
  return bits;
}

static_assert(!ScoreHook<Features>::kChangesScores, "these kernels call only the hook's masks");

// A thread's run of scores, as a Tile of core/score_hook.h.
struct ScoreRun {
  const Problem& problem;
  const Sequence& sequence;
  Side side;
  int row;
  int first;

  JAX_ATTN_DEVICE void keep_own_segment(uint32_t& bits) const {
    bits &= in_own_segment(problem, sequence, side, row, first);
  }
};

// By the whole warp. `side` is the held one.
JAX_ATTN_DEVICE void replace_hidden(float (&values)[kRun], float with, const Problem& problem,
                                    const Sequence& sequence, Side side, int row, gpu::Step run) {
  const Interval seen = sequence.with_rows(side).seen_by(row).relative_to(run.first);
  uint32_t bits =
      low_bits(clamp(seen.end, 0, int{kRun})) & ~low_bits(clamp(seen.begin, 0, int{kRun}));
  if (run.partial)
    ScoreHook<Features>::visible(ScoreRun{problem, sequence, side, row, run.first}, bits);
#pragma unroll
  for (int i = 0; i < kRun; ++i) values[i] = bits >> i & 1 ? values[i] : with;
}

}  // namespace jax_attn::sm100
