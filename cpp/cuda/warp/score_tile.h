// Which of a warp's scores count: by the band, the segment ids, the mask and dropout.
#pragma once

#include <cstdint>

#include "core/problem.h"
#include "cuda/ptx/memory.h"
#include "cuda/warp/fragment.h"

namespace jax_attn::warp {

// It needs no score, so a kernel works it out while the product runs.
struct Pattern {
  bool hides = false;  // whether `visible` matters
  ElementBits visible;
  ElementBits kept;  // by dropout
};

// Lane l's bit b becomes lane b's bit l.
JAX_ATTN_DEVICE uint32_t transpose_bits(uint32_t word) {
  uint32_t low = 0x0000ffff;
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2, low ^= low << distance) {
    const uint32_t theirs = ptx::shuffle_xor(word, distance);
    word = lane() & distance ? (word & ~low) | (theirs >> distance & low)
                             : (word & low) | (theirs << distance & ~low);
  }
  return word;
}

// The place of a warp's `Scores`, whose rows are of `kSide`. It may overhang the sequence.
template <class Scores, Side kSide>
struct ScoreTile {
  const Problem& problem;
  const Sequence& sequence;
  int head;
  int first_row;
  int first_column;

  template <bool kGeneral>
  JAX_ATTN_DEVICE Pattern pattern(bool crosses_band, bool is_partial) const {
    Pattern pattern{crosses_band || (kGeneral && is_partial), {}, {}};
    if (crosses_band) pattern.visible = in_band();
    if constexpr (kGeneral) {
      if (is_partial && problem.query_segments) pattern.visible = pattern.visible & in_segment();
      if (is_partial && problem.mask) pattern.visible = pattern.visible & in_mask();
      if (problem.dropout) pattern.kept = kept_by_dropout();
    }
    return pattern;
  }

  JAX_ATTN_DEVICE ElementBits in_band() const {
    const Visibility band = sequence.with_rows(kSide);
    return {{columns_in(band.seen_by(first_row + fragment_row(0))),
             columns_in(band.seen_by(first_row + fragment_row(1)))}};
  }

  // The nearest position that exists. The band hides, or nobody stores, what is read in its place.
  JAX_ATTN_DEVICE int live_row(int row) const {
    return clamp(first_row + fragment_row(row), 0, sequence.live(kSide) - 1);
  }

  JAX_ATTN_DEVICE uint32_t live_columns() const { return columns_in({0, sequence.live(other(kSide))}); }
  JAX_ATTN_DEVICE int own_first_column() const { return first_column + Scores::first_column(); }

  // Calls `visit(its value, column)` for each of this thread's columns. Those not live give zero.
  template <class T, class Visit>
  JAX_ATTN_DEVICE void for_each_column(const T* per_position, Visit visit) const {
    const T* const own = per_position + own_first_column();
    const uint32_t live = live_columns();
#pragma unroll
    for (int column = 0; column < Scores::kThreadColumns; ++column) {
      visit(live & (1u << column) ? ptx::load_global(own + Scores::column_offset(column)) : T{}, column);
    }
  }

 private:
  static constexpr int kPeriod = Scores::kRun * kQuadLanes;

  JAX_ATTN_DEVICE uint32_t columns_in(Interval positions) const {
    return columns_before(positions.end) & ~columns_before(positions.begin);
  }

  JAX_ATTN_DEVICE uint32_t columns_before(int position) const {
    const int limit = clamp(position - first_column, 0, int{Scores::kColumns});
    const int in_last_run = clamp(limit % kPeriod - Scores::first_column(), 0, int{Scores::kRun});
    return low_bits(limit / kPeriod * Scores::kRun + in_last_run);
  }

  template <class T, class Test>
  JAX_ATTN_DEVICE ElementBits test_pairs(const T* of_rows, const T* of_columns, Test test) const {
    const T own[] = {ptx::load_global(of_rows + live_row(0)), ptx::load_global(of_rows + live_row(1))};
    ElementBits bits{{0, 0}};
    for_each_column(of_columns, [&](T theirs, int column) {
      if (test(own[0], theirs)) bits.rows[0] |= 1u << column;
      if (test(own[1], theirs)) bits.rows[1] |= 1u << column;
    });
    return bits;
  }

  JAX_ATTN_DEVICE ElementBits in_segment() const {
    return test_pairs(problem.segments(sequence, kSide), problem.segments(sequence, other(kSide)),
                      [](int a, int b) { return a == b; });
  }

  JAX_ATTN_DEVICE ElementBits kept_by_dropout() const {
    return test_pairs(problem.dropout_words(sequence, head, kSide),
                      problem.dropout_words(sequence, head, other(kSide)),
                      [&](uint32_t a, uint32_t b) { return problem.dropout.keeps(a, b); });
  }

  // Picks this thread's bits out of those of the tile's `word`-th 32 columns.
  JAX_ATTN_DEVICE static uint32_t own_bits(uint32_t bits, int word) {
    uint32_t picked = 0;
#pragma unroll
    for (int run = 0; run < kWordBits / kPeriod; ++run) {
      picked |= (bits >> Scores::first_column() >> run * kPeriod & low_bits(Scores::kRun))
                << run * Scores::kRun;
    }
    return picked << word * (kWordBits / kQuadLanes);
  }

  JAX_ATTN_DEVICE uint32_t mask_bits(int query, int first_key) const {
    const int live_query = clamp(query, 0, sequence.live(Side::kQueries) - 1);
    return problem.mask.row(sequence.batch, head, live_query).from(first_key);
  }

  JAX_ATTN_DEVICE ElementBits in_mask() const {
    constexpr int kWords = ceil_div(int{Scores::kColumns}, int{kWordBits});
    ElementBits bits{{0, 0}};
    if constexpr (kSide == Side::kQueries) {
#pragma unroll
      for (int i = 0; i < kWords * kThreadRows; ++i) {
        const int row = i / kWords, word = i % kWords;
        bits.rows[row] |= own_bits(
            mask_bits(first_row + fragment_row(row), first_column + word * kWordBits), word);
      }
    } else {
      // The mask's words run along the keys. A lane reads the warp's 16 keys for two queries, and
      // after a transposition holds 32 queries of one key.
#pragma unroll
      for (int word = 0; word < kWords; word += 2) {
        const int query = first_column + word * kWordBits + lane();
        const uint32_t of_key = transpose_bits((mask_bits(query, first_row) & low_bits(kRows)) |
                                               mask_bits(query + kWordBits, first_row) << kRows);
#pragma unroll
        for (int i = 0; i < kThreadRows * lesser(2, kWords - word); ++i) {
          const int row = i % kThreadRows, half = i / kThreadRows;
          bits.rows[row] |= own_bits(ptx::shuffle(of_key, half * kRows + fragment_row(row)), word + half);
        }
      }
    }
    return bits;
  }
};

}  // namespace jax_attn::warp
