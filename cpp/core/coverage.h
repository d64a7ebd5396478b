// How much of a tile of scores the segment ids and the masks leave. The band is judged apart.
#pragma once

#include <climits>
#include <cstdint>

#include "core/portability.h"
#include "core/problem.h"

namespace jax_attn {

// What may occur in a tile. Parts of a tile combine by union, and conditions by `both`.
struct Coverage {
  bool shown = false;
  bool hidden = false;

  JAX_ATTN_INLINE static constexpr Coverage full() { return {true, false}; }

  JAX_ATTN_INLINE constexpr Coverage with_part(Coverage part) const {
    return {shown || part.shown, hidden || part.hidden};
  }
  JAX_ATTN_INLINE constexpr Coverage both(Coverage condition) const {
    return {shown && condition.shown, hidden || condition.hidden};
  }
};

// Enough about a tile's segment ids to tell, in constant time, most pairs of tiles that share none.
// The range decides for sorted ids, and the signature for a few ids in any order.
struct alignas(16) SegmentSummary {
  int lowest = INT_MAX;
  int highest = INT_MIN;
  uint64_t signature = 0;

  JAX_ATTN_INLINE static SegmentSummary of(int id) {
    return {id, id, uint64_t{1} << (static_cast<uint32_t>(id) % 64)};
  }

  JAX_ATTN_INLINE SegmentSummary with(SegmentSummary more) const {
    return {lesser(lowest, more.lowest), greater(highest, more.highest),
            signature | more.signature};
  }

  // Of every `stride`-th of the positions.
  JAX_ATTN_INLINE static SegmentSummary over(const int32_t* ids, Interval positions,
                                             int stride = 1) {
    SegmentSummary summary;
    for (int i = positions.begin; i < positions.end; i += stride)
      summary = summary.with(of(ids[i]));
    return summary;
  }

  JAX_ATTN_INLINE Coverage against(SegmentSummary columns) const {
    return {.shown = lowest <= columns.highest && columns.lowest <= highest &&
                     (signature & columns.signature) != 0,
            .hidden = lowest != columns.highest || highest != columns.lowest};
  }
};

// Of those of `keys` that lie in one query's band.
JAX_ATTN_INLINE Coverage mask_coverage(const BitMask& mask, const Sequence& sequence, int head,
                                       int query, Interval keys) {
  const Interval seen = keys.intersect(sequence.visibility.seen_by(query));
  const BitMask::Row row = mask.first_row(sequence.batch, head).down(query);
  uint32_t shown = 0, hidden = 0;
  for (int key = seen.begin; key < seen.end; key += kWordBits) {
    const uint32_t bits = row.from(key), counted = low_bits(lesser(seen.end - key, kWordBits));
    shown |= bits & counted;
    hidden |= ~bits & counted;
  }
  return {shown != 0, hidden != 0};
}

// Of the blocks that a tile overlaps.
JAX_ATTN_INLINE Coverage block_coverage(const BlockSummary& blocks, const Sequence& sequence,
                                        int head, Interval queries, Interval keys) {
  queries = queries.intersect({0, sequence.live(Side::kQueries)});
  keys = keys.intersect({0, sequence.live(Side::kKeys)});
  const Divisor& height = blocks.shown.block_queries;
  const int width = 1 << blocks.shown.key_shift;
  const BitMask::Row shown = blocks.shown.first_row(sequence.batch, head),
                     full = blocks.full.first_row(sequence.batch, head);
  if (queries.empty() || keys.empty()) return {};
  uint32_t any_shown = 0, all_full = 1;
  JAX_ATTN_NO_UNROLL
  for (int query = height.divide(queries.begin) * height.value; query < queries.end;
       query += height.value) {
    JAX_ATTN_NO_UNROLL
    for (int key = keys.begin & -width; key < keys.end; key += width) {
      any_shown |= shown.down(query).at(key);
      all_full &= full.down(query).at(key);
    }
  }
  return {any_shown != 0, all_full == 0};
}

}  // namespace jax_attn
