// The rows of a task's tile that one wave holds, and which streamed positions they see.
#pragma once

#include <cstdint>

#include "core/score_hook.h"
#include "gpu/work_list.h"
#include "rocm/gfx942/fragments.h"

namespace jax_attn::gfx942 {

// Where a lane's bit is clear.
JAX_ATTN_DEVICE void replace_hidden(Accumulator& values, uint32_t visible, int fragment,
                                    float with) {
#pragma unroll
  for (int i = 0; i < kLaneElements; ++i) {
    if (!(visible >> (fragment * kLaneElements + i) & 1)) values[i] = with;
  }
}

template <class Tiles>
class HeldRows {
  using Run = Runs<Tiles::kStreamed>;
  static constexpr Side kSide = Tiles::kSide;

 public:
  // For each fragment, a bit for each position of the lane's run.
  using Visible = isa::Vector<uint32_t, Tiles::kFragments>;

  JAX_ATTN_DEVICE HeldRows(const gpu::Task& task, int wave)
      : sequence_(task.sequence), first_(task.first_row + wave * Tiles::kWaveRows) {
    const Interval live = Interval::of_size(first_, Tiles::kWaveRows).intersect(band().live_rows());
    seen_by_any_ = band().seen_by_any(live);
    seen_by_all_ = band().seen_by_all(live);
  }

  JAX_ATTN_DEVICE int position(Lane lane, int fragment) const {
    return first_ + fragment * kFragment + lane.row;
  }
  JAX_ATTN_DEVICE bool is_live(int position) const { return band().live_rows().contains(position); }
  JAX_ATTN_DEVICE bool is_in_array(int position) const {
    return Interval{0, sequence_.extent(kSide).size()}.contains(position);
  }

  // The lane's row of a fragment, in an input or in a result.
  template <class Element, int kHead>
  JAX_ATTN_DEVICE Rows<kHead> load(Lane lane, int fragment, const void* array, Layout layout,
                                   int head) const {
    const int own = position(lane, fragment);
    const int64_t offset =
        layout.offset(sequence_.input_entry(kSide), sequence_.extent(kSide).begin + own, head);
    return Rows<kHead>::load(lane, static_cast<const Element*>(array) + offset,
                             is_live(own) ? layout.head_size : 0);
  }

  template <class Element, int kHead>
  JAX_ATTN_DEVICE void store(Lane lane, int fragment, void* array, Layout layout, int head,
                             const WeightedSums<Element, kHead>& sums, float factor) const {
    const int own = position(lane, fragment);
    const int64_t offset =
        layout.offset(sequence_.batch, sequence_.extent(kSide).begin + own, head);
    if (!is_in_array(own)) return;
    sums.store(lane, static_cast<Element*>(array) + offset, layout.head_size, factor);
  }

  JAX_ATTN_DEVICE bool see_any_of(gpu::Step step) const {
    return !seen_by_any_.intersect(span(step)).empty();
  }
  JAX_ATTN_DEVICE bool see_all_of(gpu::Step step) const {
    return !step.partial && seen_by_all_.contains(span(step));
  }

  JAX_ATTN_DEVICE Visible visible(const Problem& problem, int head, gpu::Step step) const {
    const Lane lane = Lane::unhoisted();
    const int first = step.first + Run::first(lane.quarter);
    Visible bits;
#pragma unroll
    for (int i = 0; i < Tiles::kFragments; ++i) {
      const Interval seen = band().seen_by(position(lane, i)).relative_to(first);
      bits[i] = lowest_of_run(seen.end) & ~lowest_of_run(seen.begin);
    }
    if (step.partial) ScoreHook<Features>::visible(Scores{problem, *this, head, lane, first}, bits);
    return bits;
  }

 private:
  static_assert(!ScoreHook<Features>::kChangesScores, "these kernels call only the hook's masks");

  // Of a lane's run from the position `first`, as a Tile of core/score_hook.h.
  struct Scores {
    const Problem& problem;
    const HeldRows& rows;
    int head;
    Lane lane;
    int first;

    JAX_ATTN_DEVICE void keep_own_segment(Visible& bits) const {
      bits &= rows.in_own_segment(problem, lane, first);
    }

    JAX_ATTN_DEVICE void keep_unmasked(Visible& bits) const {
      bits &= rows.shown_by_mask(problem, head, lane, first);
    }
  };

  JAX_ATTN_DEVICE Visibility band() const { return sequence_.with_rows(kSide); }
  JAX_ATTN_DEVICE static Interval span(gpu::Step step) {
    return Interval::of_size(step.first, Tiles::kStreamed);
  }
  JAX_ATTN_DEVICE static uint32_t lowest_of_run(int count) {
    return (1u << clamp(count, 0, int{Run::kSize})) - 1;
  }

  // A position before the sequence is hidden anyway. It reads the first, so that no load branches.
  JAX_ATTN_DEVICE static uint32_t readable(int position) { return greater(position, 0); }

  JAX_ATTN_DEVICE Visible shown_by_mask(const Problem& problem, int head, Lane lane,
                                        int first) const {
    const BitMask::Row rows = problem.mask.first_row(sequence_.batch, head);
    Visible bits = 0;
#pragma unroll
    for (int i = 0; i < Tiles::kFragments; ++i) {
      const uint32_t own = readable(position(lane, i));
      if constexpr (kSide == Side::kQueries) {
        bits[i] = rows.down(own).from(first);
      } else {
#pragma unroll 4
        for (int j = 0; j < Run::kSize; ++j) bits[i] |= rows.down(readable(first + j)).at(own) << j;
      }
    }
    return bits;
  }

  JAX_ATTN_DEVICE Visible in_own_segment(const Problem& problem, Lane lane, int first) const {
    const int32_t* const streamed = problem.segments(sequence_, other(kSide));
    int32_t own[Tiles::kFragments];
#pragma unroll
    for (int i = 0; i < Tiles::kFragments; ++i) {
      own[i] = problem.segments(sequence_, kSide)[readable(position(lane, i))];
    }
    Visible bits = 0;
#pragma unroll 4
    for (int j = 0; j < Run::kSize; ++j) {
      const int32_t id = streamed[readable(first + j)];
#pragma unroll
      for (int i = 0; i < Tiles::kFragments; ++i) bits[i] |= uint32_t{id == own[i]} << j;
    }
    return bits;
  }

  const Sequence& sequence_;
  int first_;
  Interval seen_by_any_;
  Interval seen_by_all_;  // rows before the sequence are never stored, and do not count
};

}  // namespace jax_attn::gfx942
