// Finds the centres of centring.h: for each query, a mean of keys that it sees.
//
// A sample of keys serves a tile of queries. It lies beside the tile, because rotary embeddings
// turn an offset slowly along the sequence. Where segment ids, a mask, a bias or a function hide
// some of the sample, neighbouring queries form groups by what they see, and each group gets a mean
// of its own.
#pragma once

#include <cstdint>

#include "core/buffers.h"
#include "core/portability.h"
#include "core/problem.h"
#include "core/slots.h"

namespace jax_attn {

// One bit for each key of a sample, or for each query of a tile that has a pattern.
using SampleBits = uint64_t;
using QueryBits = uint64_t;

JAX_ATTN_INLINE uint64_t first_bits(int count) {
  return count == 0 ? 0 : ~uint64_t{0} >> (64 - count);
}
JAX_ATTN_INLINE int lowest_bit(uint64_t bits) { return count_ones((bits & -bits) - 1); }

// Evenly spaced positions.
struct KeySample {
  static constexpr int kMaxKeys = 64;

  int first;
  int stride;
  int size;

  JAX_ATTN_INLINE static KeySample of(Interval keys) {
    const int stride = greater(ceil_div(keys.size(), int{kMaxKeys}), 1);
    return {keys.begin, stride, ceil_div(keys.size(), stride)};
  }

  JAX_ATTN_INLINE int operator[](int index) const { return first + index * stride; }
  JAX_ATTN_INLINE SampleBits all() const { return first_bits(size); }
};

// What turns a sum of keys into a centre. A key that is hidden from some queries may be NaN or
// infinite, and the correction must not carry that any further.
JAX_ATTN_INLINE float centre_from(float sum, SampleBits keys) {
  return fabsf(sum) < kInfinity ? sum * (1.0f / count_ones(keys)) : 0.0f;
}

// A score function hides a key if it makes a score of zero this or less, as an additive mask does.
inline constexpr float kMaskingLogit = -1000.0f;

// One tile of queries of one key head. Its query heads share their centres.
class CentreTile {
 public:
  // With a pattern, the sample has every key beside the tile, so that no short segment is missed.
  static constexpr int kPatternedQueries = KeySample::kMaxKeys, kPlainQueries = 256;

  // Queries that see nothing of the nearby sample try one that spans the tile's whole band.
  enum Reach { kNearby, kWholeBand, kReaches };

  JAX_ATTN_INLINE static bool is_patterned(const Problem& problem) {
    return problem.has_pattern() || problem.may_be_far() || problem.mask_function;
  }

  JAX_ATTN_INLINE static TileSlots slots(const Problem& problem) {
    return {problem, Side::kQueries,
            is_patterned(problem) ? int{kPatternedQueries} : int{kPlainQueries}};
  }

  // The centres that an entry needs room for, unless that is more than one a query. Blocks that are
  // at least as tall as a tile divide it into two groups at most.
  JAX_ATTN_INLINE static int most_centres(const Problem& problem) {
    if (!is_patterned(problem)) return slots(problem).count();
    const bool has_only_blocks =
        (problem.features & (kPattern | kBias | kScoreFunction | kMaskFunction)) == kMask &&
        problem.blocks && problem.mask.block_queries.value >= kPatternedQueries;
    return has_only_blocks ? 2 * slots(problem).count() : problem.queries;
  }

  JAX_ATTN_INLINE static int64_t count(const Problem& problem) {
    return int64_t{problem.batch} * slots(problem).count() * problem.key_heads;
  }

  // Neighbouring indices take neighbouring heads, as memory has them.
  JAX_ATTN_INLINE CentreTile(const Problem& problem, const Centring& centring, uint32_t index)
      : problem_(problem), centring_(centring), key_head_(index % problem.key_heads) {
    const uint32_t per_entry = slots(problem).count(), slot = index / problem.key_heads;
    slot_ = slot % per_entry;
    const HeldTile tile = slots(problem).tile_in(slot / per_entry, slot_);
    sequence_ = tile.sequence;
    span_ = tile.rows;
  }

  JAX_ATTN_INLINE const Sequence& sequence() const { return sequence_; }
  JAX_ATTN_INLINE int head() const { return key_head_ * problem_.group_size() + member_; }

  // Padding included.
  JAX_ATTN_INLINE Interval queries() const {
    return span_.intersect({0, sequence_.queries.size()});
  }

  JAX_ATTN_INLINE KeySample sample(Reach reach) const {
    const Visibility& visibility = sequence_.visibility;
    if (centring_.is_taken_from_keys)
      return KeySample::of(visibility.seen_by_any({0, visibility.rows}));
    const Interval seen = visibility.seen_by_any(span_);
    if (reach == kWholeBand || seen.size() <= span_.size()) return KeySample::of(seen);
    const int first = clamp(diagonal(), seen.begin, seen.end - span_.size());
    return KeySample::of(Interval::of_size(first, span_.size()));
  }

  // A query takes its centre from the first attempt in which it sees a key: either reach for the
  // group's first head, and then for the others, unless all see the same.
  JAX_ATTN_INLINE int attempts() const {
    const bool may_differ = problem_.mask.shape.heads > 1 || problem_.bias.shape.heads > 1 ||
                            problem_.features & (kScoreFunction | kMaskFunction);
    return kReaches * (may_differ ? problem_.group_size() : 1);
  }

  JAX_ATTN_INLINE KeySample begin(int attempt) {
    member_ = attempt / kReaches;
    return sample(Reach(attempt % kReaches));
  }

  // Which of the `wanted` queries see a key, by the segment ids, the mask and the bias. Each back
  // end asks the functions in its own way.
  JAX_ATTN_INLINE QueryBits viewers_of(int key, QueryBits wanted) const {
    const Interval all = queries();
    const auto keep_if = [&](auto sees) {
      constexpr int kInFlight = 8;
      QueryBits kept = 0;
      JAX_ATTN_NO_UNROLL
      for (int first = 0; first < all.size(); first += kInFlight) {
        uint32_t bits = 0;
        for (int i = 0; i < kInFlight; ++i)
          bits |= uint32_t{sees(lesser(all.begin + first + i, all.end - 1))} << i;
        kept |= QueryBits{bits} << first;
      }
      wanted &= kept;
    };
    if (problem_.query_segments) {
      const int32_t own = problem_.segments(sequence_, Side::kKeys)[key];
      const int32_t* const ids = problem_.segments(sequence_, Side::kQueries);
      keep_if([&](int query) { return ids[query] == own; });
    }
    if (problem_.mask) {
      const BitMask::Row row = problem_.mask.first_row(sequence_.batch, head());
      keep_if([&](int query) { return row.down(query).at(key) != 0; });
    }
    if (problem_.bias) {
      const Broadcast& shape = problem_.bias.shape;
      const int64_t column =
          shape.plane_offset(sequence_.batch, head()) + key * shape.column_stride();
      const int64_t first = column + int64_t{all.begin} * shape.row_stride();
      if (problem_.bias.masks_any(first, shape.row_stride(), shape.rows > 1 ? all.size() : 1)) {
        keep_if([&](int query) {
          return !problem_.bias.masks_any(column + int64_t{query} * shape.row_stride(), 0, 1);
        });
      }
    }
    return wanted;
  }

  // Calls `visit(queries, keys)` for each run of queries in which neighbours share a key. `viewers`
  // has the queries of each key of the sample. Returns those that have any key.
  template <class Visit>
  JAX_ATTN_INLINE QueryBits for_each_group(const QueryBits* viewers, int keys, Visit visit) const {
    QueryBits all = 0, with_previous = 0;
    for (int i = 0; i < keys; ++i) all |= viewers[i], with_previous |= viewers[i] & viewers[i] << 1;
    JAX_ATTN_NO_UNROLL
    for (QueryBits firsts = all & ~with_previous; firsts != 0; firsts &= firsts - 1) {
      const int first = lowest_bit(firsts), size = 1 + lowest_bit(~(with_previous >> first >> 1));
      const QueryBits group = first_bits(size) << first;
      SampleBits seen = 0;
      for (int i = keys - 1; i >= 0; --i) seen = seen << 1 | ((viewers[i] & group) != 0);
      visit(Interval::of_size(queries().begin + first, size), seen);
    }
    return all;
  }

  // The place of a group's centre; see `most_centres`.
  JAX_ATTN_INLINE int index_of(Interval group) const {
    if (centring_.count == problem_.queries) return sequence_.queries.begin + group.begin;
    return is_patterned(problem_) ? 2 * slot_ + (group.begin > queries().begin) : slot_;
  }

  template <class Element>
  JAX_ATTN_INLINE Element* centre_of(Interval group) const {
    return centring_.at<Element>(problem_, sequence_.batch, index_of(group), key_head_);
  }

  // For each query of the sequence, the index of its centre.
  JAX_ATTN_INLINE int32_t* indices() const {
    return centring_.centre_of_query + centring_.first_query(problem_, sequence_, key_head_);
  }

  template <class Element>
  JAX_ATTN_INLINE const Element* key(const void* keys, int position) const {
    return static_cast<const Element*>(keys) +
           problem_.key_layout().offset(sequence_.key_entry, sequence_.keys.begin + position,
                                        key_head_);
  }

 private:
  // The key that stands where the tile's first query does.
  JAX_ATTN_INLINE int diagonal() const {
    const int queries = sequence_.queries.size(), keys = sequence_.keys.size();
    if (queries == keys) return span_.begin;
    if (sequence_.visibility.upper < keys) return span_.begin + sequence_.visibility.upper;
    return static_cast<int>(greater(span_.begin, 0) / float(queries) * keys);
  }

  const Problem& problem_;
  const Centring& centring_;
  const int key_head_;
  int member_ = 0;  // of the group of query heads
  int slot_;
  Sequence sequence_;
  Interval span_;
};

}  // namespace jax_attn
