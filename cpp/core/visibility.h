// Causality, windows, offsets and lengths, as one band of the score matrix.
#pragma once

#include "core/portability.h"

namespace jax_attn {

// Sequence lengths and band edges stay within this, so that a sum of two cannot overflow.
inline constexpr int kMaxPosition = (1 << 30) - 1024;

// The integers from `begin` up to, and without, `end`.
struct Interval {
  int begin = 0;
  int end = 0;

  JAX_ATTN_INLINE static constexpr Interval of_size(int begin, int size) {
    return {begin, begin + size};
  }
  JAX_ATTN_INLINE constexpr bool empty() const { return end <= begin; }
  JAX_ATTN_INLINE constexpr int size() const { return empty() ? 0 : end - begin; }
  JAX_ATTN_INLINE constexpr bool contains(int index) const { return begin <= index && index < end; }
  JAX_ATTN_INLINE constexpr bool contains(Interval other) const {
    return begin <= other.begin && other.end <= end;
  }
  JAX_ATTN_INLINE constexpr Interval intersect(Interval other) const {
    return {greater(begin, other.begin), lesser(end, other.end)};
  }
  JAX_ATTN_INLINE constexpr Interval relative_to(int origin) const {
    return {begin - origin, end - origin};
  }
};

// Row i sees column j when both are live and i + lower <= j <= i + upper. Rows are queries and
// columns are keys; the backward pass asks the same questions of `transposed()`.
struct Visibility {
  int rows;
  int columns;
  int lower;
  int upper;

  JAX_ATTN_INLINE constexpr Visibility transposed() const {
    return {columns, rows, -upper, -lower};
  }

  JAX_ATTN_INLINE constexpr Interval live_rows() const { return {0, rows}; }

  // The columns that at least one row of `span` sees: all that a tile has to visit.
  JAX_ATTN_INLINE constexpr Interval seen_by_any(Interval span) const {
    const Interval live = span.intersect(live_rows());
    if (live.empty() || lower > upper) return {};
    return Interval{live.begin + lower, live.end + upper}.intersect({0, columns});
  }

  // The columns that every row of `span` sees: where a tile needs no mask.
  JAX_ATTN_INLINE constexpr Interval seen_by_all(Interval span) const {
    if (span.empty() || !live_rows().contains(span)) return {};
    return Interval{span.end - 1 + lower, span.begin + upper + 1}.intersect({0, columns});
  }

  JAX_ATTN_INLINE constexpr Interval seen_by(int row) const {
    return seen_by_all(Interval::of_size(row, 1));
  }
};

}  // namespace jax_attn
