// One attention call, as every back end receives it.
#pragma once

#include <cstdint>

#include "core/cache.h"
#include "core/element.h"
#include "core/function.h"
#include "core/options.h"
#include "core/pages.h"
#include "core/portability.h"
#include "core/score_operands.h"
#include "core/sequence.h"
#include "core/visibility.h"

namespace jax_attn {

// The shape of a dense (batch, length, heads, head size) array.
struct Layout {
  int batch;
  int length;
  int heads;
  int head_size;

  JAX_ATTN_INLINE constexpr Layout with_batch(int entries) const {
    return {entries, length, heads, head_size};
  }

  JAX_ATTN_INLINE constexpr int64_t row_stride() const { return int64_t{heads} * head_size; }
  JAX_ATTN_INLINE constexpr int64_t size() const { return int64_t{batch} * length * row_stride(); }
  JAX_ATTN_INLINE constexpr int64_t offset(int batch_index, int position, int head) const {
    return ((int64_t{batch_index} * length + position) * heads + head) * head_size;
  }
};

struct ProblemShape {
  ElementType element_type;
  int batch;
  int queries;
  int keys;
  int query_heads;
  int key_heads;
  int head_size;
  int value_head_size;

  // Keys and values have a batch of their own, which is cycled through with runs of `key_sharers`
  // entries reading the same. Their gradients have the whole batch.
  int key_batch;
  int key_sharers;
};

struct Problem : ProblemShape, Options {
  // These arrays lie in the memory of the device that runs the kernel, or are null.
  // Their values are not trusted.

  // One entry for each of the batch.
  const float* scales;
  const int32_t* query_lengths;
  const int32_t* key_lengths;
  const int32_t* bands;  // (lower, upper) pairs

  // Packed sequences: (batch, boundaries). They exclude lengths, segments, a mask and a bias.
  int boundaries;
  const int32_t* query_offsets;
  const int32_t* key_offsets;

  const int32_t* query_segments;  // (batch, queries)
  const int32_t* key_segments;    // (batch, keys)
  const float* sinks;             // (batch, query heads)
  BitMask mask;
  Bias bias;
  Dropout dropout;

  // Forward only, and without segments or a mask. `keys` is then what a row of the table
  // has room for, and an entry of the keys and values is a whole pool.
  //
  // With `query_offsets` the batch is ragged. The table, the key lengths and the draft mask then
  // have a row for each sequence, and only requests.h may be asked about those.
  Pages pages;
  DraftMask draft;

  // Forward only, for pages and contiguous caches alike.
  Divisor group;  // of the group size
  RowStrides cache_strides;
  Quantisation key_quantisation;
  Quantisation value_quantisation;

  // A score function takes the place of the soft cap and the bias, and a mask function that of the
  // mask. The latter comes with a summary, unless the sequences are packed.
  BlockSummary blocks;
  Function score_function;
  Function mask_function;

  JAX_ATTN_INLINE int stored_keys() const { return pages ? pages.count * pages.size : keys; }
  JAX_ATTN_INLINE int group_size() const { return query_heads / key_heads; }
  JAX_ATTN_INLINE int key_head(int head) const {
    return query_heads == key_heads ? head : head / group_size();  // spares a GPU two divisions
  }
  // Of a row of the array that has the values.
  JAX_ATTN_INLINE int stored_value_size() const {
    return is_latent() ? head_size : value_head_size;
  }
  JAX_ATTN_INLINE int widest_head() const { return greater(head_size, value_head_size); }
  JAX_ATTN_INLINE int length(Side side) const { return side == Side::kQueries ? queries : keys; }

  JAX_ATTN_INLINE bool is_packed() const { return boundaries > 0; }
  JAX_ATTN_INLINE bool is_latent() const { return features & kLatent; }
  JAX_ATTN_INLINE bool has_pattern() const { return features & (kPattern | kBlockSummary); }

  // Whether arrays on the device may show less than `static_visibility` does.
  JAX_ATTN_INLINE bool has_lengths_or_bands() const {
    return query_lengths || key_lengths || bands;
  }

  // Whether a tile can be judged only by reading all its bits.
  JAX_ATTN_INLINE bool has_fine_mask() const { return mask && !blocks; }

  // Logits may then lie too far from zero for one float to hold a row's log-sum-exp; see LogSum.
  JAX_ATTN_INLINE bool may_be_far() const { return features & (kBias | kScoreFunction); }

  // Whether every tile of the bias begins on 16 bytes, and is of the inputs' 16-bit type.
  JAX_ATTN_INLINE bool has_aligned_bias() const {
    return bias.type == element_type && element_type != ElementType::kFloat32 &&
           bias.shape.columns % 8 == 0 && !key_lengths;
  }

  JAX_ATTN_INLINE Layout query_layout() const { return {batch, queries, query_heads, head_size}; }
  JAX_ATTN_INLINE Layout key_layout() const { return {batch, keys, key_heads, head_size}; }
  JAX_ATTN_INLINE Layout value_layout() const { return {batch, keys, key_heads, value_head_size}; }
  JAX_ATTN_INLINE Layout out_layout() const {
    return {batch, queries, query_heads, value_head_size};
  }

  // Where a sequence begins in the log-sum-exp and its like: (batch, query heads, queries).
  JAX_ATTN_INLINE int64_t row_offset(const Sequence& sequence, int head) const {
    return (int64_t{sequence.batch} * query_heads + head) * queries + sequence.queries.begin;
  }

  // Where it begins in an array of (batch, queries) or (batch, keys).
  JAX_ATTN_INLINE int64_t token_offset(const Sequence& sequence, Side side) const {
    return int64_t{sequence.batch} * length(side) + sequence.extent(side).begin;
  }

  JAX_ATTN_INLINE const int32_t* segments(const Sequence& sequence, Side side) const {
    return (side == Side::kQueries ? query_segments : key_segments) + token_offset(sequence, side);
  }

  JAX_ATTN_INLINE const uint32_t* dropout_words(const Sequence& sequence, int head,
                                                Side side) const {
    return side == Side::kQueries ? dropout.query_words + row_offset(sequence, head)
                                  : dropout.key_words + token_offset(sequence, side);
  }

  JAX_ATTN_INLINE float sink(int batch_index, int head) const {
    return sinks[int64_t{batch_index} * query_heads + head];
  }

  JAX_ATTN_INLINE float scale(int batch_index) const {
    return scales ? scales[batch_index] : static_scale;
  }

  // What the host knows of every sequence, for planning.
  JAX_ATTN_INLINE Visibility static_visibility() const {
    return bounded(queries, keys, static_lower, static_upper);
  }

  // What lies before the first boundary and after the last counts as two sequences of padding.
  JAX_ATTN_INLINE int sequences_per_entry() const { return boundaries + 1; }

  JAX_ATTN_INLINE int sequence_begin(Side side, int batch_index, int index) const {
    if (index == 0) return 0;
    if (index > boundaries) return length(side);
    const int32_t* const offsets = side == Side::kQueries ? query_offsets : key_offsets;
    return clamp(offsets[int64_t{batch_index} * boundaries + index - 1], 0, length(side));
  }

  JAX_ATTN_INLINE Interval packed_extent(Side side, int batch_index, int index) const {
    const int begin = sequence_begin(side, batch_index, index);
    return {begin, greater(begin, sequence_begin(side, batch_index, index + 1))};
  }

  JAX_ATTN_INLINE int lower_edge(int batch_index) const {
    return bands ? bands[2 * int64_t{batch_index}] : static_lower;
  }
  JAX_ATTN_INLINE int upper_edge(int batch_index) const {
    return bands ? bands[2 * int64_t{batch_index} + 1] : static_upper;
  }

  JAX_ATTN_INLINE int key_entry(uint32_t batch_index) const {
    return key_batch == batch ? batch_index : batch_index / key_sharers % key_batch;
  }

  JAX_ATTN_INLINE Sequence sequence(int batch_index, int index = 0) const {
    const int lower = lower_edge(batch_index), upper = upper_edge(batch_index);
    return is_packed() ? packed_sequence(batch_index, index, lower, upper)
                       : padded_sequence(batch_index, lower, upper);
  }

  JAX_ATTN_INLINE Sequence padded_sequence(int batch_index, int lower, int upper) const {
    const int rows = query_lengths ? clamp(query_lengths[batch_index], 0, queries) : queries;
    const int columns = key_lengths ? clamp(key_lengths[batch_index], 0, keys) : keys;
    return {batch_index,
            {0, queries},
            {0, keys},
            bounded(rows, columns, lower, upper),
            key_entry(batch_index)};
  }

 private:
  // The edges are first held within the array, so that the shift cannot overflow.
  JAX_ATTN_INLINE Sequence packed_sequence(int batch_index, int index, int lower, int upper) const {
    const Interval rows = packed_extent(Side::kQueries, batch_index, index);
    const Interval columns = packed_extent(Side::kKeys, batch_index, index);
    if (index == 0 || index == boundaries) return {batch_index, rows, columns, {}, 0};
    const int to_bottom_right = columns.size() - rows.size();
    return {batch_index, rows, columns,
            bounded(rows.size(), columns.size(), clamp(lower, -keys, queries) + to_bottom_right,
                    clamp(upper, -keys, queries) + to_bottom_right),
            key_entry(batch_index)};
  }

  JAX_ATTN_INLINE Visibility bounded(int rows, int columns, int lower, int upper) const {
    return {rows, columns, clamp(lower, -queries, keys), clamp(upper, -queries, keys)};
  }
};

}  // namespace jax_attn
