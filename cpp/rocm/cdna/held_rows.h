// The rows of a task's tile that one wave holds, and which streamed positions they see.
#pragma once

#include <cstdint>

#include "core/score_hook.h"
#include "gpu/work_list.h"
#include "rocm/cdna/score_run.h"

namespace jax_attn::cdna {

template <Tiles kTiles, class Features>
class HeldRows {
  using Run = Runs<kTiles.streamed>;
  static constexpr Side kSide = kTiles.side;
  static constexpr int kRows = kTiles.fragments * kFragment;

 public:
  // For each fragment, a bit for each position of the lane's run.
  using Visible = isa::Vector<uint32_t, kTiles.fragments>;

  JAX_ATTN_DEVICE HeldRows(const Sequence& sequence, int first_row, int wave)
      : sequence_(sequence), first_(first_row + wave * kRows) {
    const Interval live = Interval::of_size(first_, kRows).intersect(band().live_rows());
    const Interval any = band().seen_by_any(live), all = band().seen_by_all(live);
    seen_by_any_ =
        Starts::of(any.empty() ? Interval{} : Interval{any.begin - kTiles.streamed + 1, any.end});
    seen_by_all_ = Starts::of({all.begin, all.end - kTiles.streamed + 1});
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

  template <class Sums>
  JAX_ATTN_DEVICE void store(Lane lane, int fragment, void* array, Layout layout, int head,
                             const Sums& sums, float factor) const {
    const int own = position(lane, fragment);
    const int64_t offset =
        layout.offset(sequence_.batch, sequence_.extent(kSide).begin + own, head);
    if (!is_in_array(own)) return;
    sums.store(lane, static_cast<typename Sums::Element*>(array) + offset, layout.head_size,
               factor);
  }

  JAX_ATTN_DEVICE bool see_any_of(gpu::Step step) const { return seen_by_any_.has(step.first); }
  JAX_ATTN_DEVICE bool see_all_of(gpu::Step step) const {
    return !step.partial && seen_by_all_.has(step.first);
  }

  JAX_ATTN_DEVICE Visible visible(const Problem& problem, int head, gpu::Step step) const {
    const Lane lane = Lane::unhoisted();
    const int first = step.first + Run::first(lane.quarter);
    Visible bits;
#pragma unroll
    for (int i = 0; i < kTiles.fragments; ++i) {
      bits[i] = bits_in<Run::kSize>(band().seen_by(position(lane, i)).relative_to(first));
    }
    if (step.partial) ScoreHook<Features>::visible(Scores{problem, *this, head, lane, first}, bits);
    return bits;
  }

  // All of them, in a call without dropout.
  JAX_ATTN_DEVICE Visible kept_by_dropout(const Problem& problem, int head, gpu::Step step) const {
    if (!Features::has_dropout(problem)) return ~0u;
    const Lane lane = Lane::unhoisted();
    return where(
        lane, step.first + Run::first(lane.quarter),
        [&](Side side) { return problem.dropout_words(sequence_, head, side); },
        [&](uint32_t a, uint32_t b) { return problem.dropout.keeps(a, b); });
  }

  // For a held fragment's scores from one of the step's fragments on.
  JAX_ATTN_DEVICE ScoreRun<kSide> run(const Problem& problem, int head, Lane lane, int held,
                                      gpu::Step step, int fragment = 0) const {
    return {problem,
            sequence_,
            head,
            position(lane, held),
            step.first + Run::first(lane.quarter, fragment),
            span(step)};
  }

 private:
  // The first positions of some steps, in a form that takes one comparison.
  struct Starts {
    uint32_t begin;
    uint32_t count;

    JAX_ATTN_DEVICE static Starts of(Interval own) {
      return {uint32_t(own.begin), uint32_t(own.size())};
    }
    JAX_ATTN_DEVICE bool has(int first) const { return first - begin < count; }
  };

  // Of a lane's run from the position `first`, as a Tile of the score hook's masks.
  struct Scores {
    const Problem& problem;
    const HeldRows& rows;
    int head;
    Lane lane;
    int first;

    JAX_ATTN_DEVICE void keep_own_segment(Visible& bits) const {
      bits &= rows.where(
          lane, first, [&](Side side) { return problem.segments(rows.sequence_, side); },
          [](int32_t a, int32_t b) { return a == b; });
    }

    JAX_ATTN_DEVICE void keep_unmasked(Visible& bits) const {
      bits &= rows.shown_by_mask(problem, head, lane, first);
    }
  };

  JAX_ATTN_DEVICE Visibility band() const { return sequence_.with_rows(kSide); }
  JAX_ATTN_DEVICE static Interval span(gpu::Step step) {
    return Interval::of_size(step.first, kTiles.streamed);
  }

  JAX_ATTN_DEVICE Visible shown_by_mask(const Problem& problem, int head, Lane lane,
                                        int first) const {
    const BitMask::Row rows = problem.mask.first_row(sequence_.batch, head);
    Visible bits = 0;
#pragma unroll
    for (int i = 0; i < kTiles.fragments; ++i) {
      const uint32_t own = readable(sequence_, kSide, position(lane, i));
      if constexpr (kSide == Side::kQueries) {
        bits[i] = rows.down(own).from(first);
      } else {
#pragma unroll 4
        for (int j = 0; j < Run::kSize; ++j)
          bits[i] |= rows.down(readable(sequence_, other(kSide), first + j)).at(own) << j;
      }
    }
    return bits;
  }

  // Where `test` holds of a held position's word and a streamed one's, from `words_of(side)`.
  template <class WordsOf, class Test>
  JAX_ATTN_DEVICE Visible where(Lane lane, int first, WordsOf words_of, Test test) const {
    const auto* const streamed = words_of(other(kSide));
    Visible own, bits = 0;
#pragma unroll
    for (int i = 0; i < kTiles.fragments; ++i)
      own[i] = words_of(kSide)[readable(sequence_, kSide, position(lane, i))];
#pragma unroll 4
    for (int j = 0; j < Run::kSize; ++j) {
      const uint32_t word = streamed[readable(sequence_, other(kSide), first + j)];
#pragma unroll
      for (int i = 0; i < kTiles.fragments; ++i) bits[i] |= uint32_t{test(own[i], word)} << j;
    }
    return bits;
  }

  const Sequence& sequence_;
  int first_;
  Starts seen_by_any_;
  Starts seen_by_all_;  // rows before the sequence are never stored, and do not count
};

}  // namespace jax_attn::cdna
