// One attention call, as every back end receives it.
#pragma once

#include <cstdint>

#include "core/element.h"
#include "core/portability.h"
#include "core/visibility.h"

namespace jax_attn {

// The shape of a dense (batch, length, heads, head size) array.
struct Layout {
  int batch;
  int length;
  int heads;
  int head_size;

  JAX_ATTN_INLINE constexpr int64_t row_stride() const { return int64_t{heads} * head_size; }
  JAX_ATTN_INLINE constexpr int64_t size() const { return int64_t{batch} * length * row_stride(); }
  JAX_ATTN_INLINE constexpr int64_t offset(int batch_index, int position, int head) const {
    return ((int64_t{batch_index} * length + position) * heads + head) * head_size;
  }
};

struct Problem {
  ElementType element_type;
  int batch;
  int queries;
  int keys;
  int query_heads;
  int key_heads;
  int head_size;
  int value_head_size;

  // Known while tracing, and the same for the whole batch.
  float static_scale;
  int static_lower;
  int static_upper;

  // One entry a sequence, in the memory of the device that runs the kernel, or null. Their values
  // are not trusted.
  const float* scales;
  const int32_t* query_lengths;
  const int32_t* key_lengths;
  const int32_t* bands;  // (lower, upper) pairs

  JAX_ATTN_INLINE int group_size() const { return query_heads / key_heads; }
  JAX_ATTN_INLINE int widest_head() const { return greater(head_size, value_head_size); }

  JAX_ATTN_INLINE Layout query_layout() const { return {batch, queries, query_heads, head_size}; }
  JAX_ATTN_INLINE Layout key_layout() const { return {batch, keys, key_heads, head_size}; }
  JAX_ATTN_INLINE Layout value_layout() const { return {batch, keys, key_heads, value_head_size}; }
  JAX_ATTN_INLINE Layout out_layout() const {
    return {batch, queries, query_heads, value_head_size};
  }

  // The log-sum-exp and its cotangent are (batch, query heads, queries).
  JAX_ATTN_INLINE int64_t lse_offset(int batch_index, int head, int query) const {
    return (int64_t{batch_index} * query_heads + head) * queries + query;
  }

  JAX_ATTN_INLINE float scale(int batch_index) const {
    return scales ? scales[batch_index] : static_scale;
  }

  // With a traced scale, `d_query` is the gradient of scale * query. The caller derives both the
  // query's and the scale's gradient from it, which it could not do after a product with zero.
  JAX_ATTN_INLINE float query_gradient_scale() const { return scales ? 1.0f : static_scale; }

  // What the host knows of every sequence, for planning.
  JAX_ATTN_INLINE Visibility static_visibility() const {
    return bounded({queries, keys, static_lower, static_upper});
  }

  JAX_ATTN_INLINE Visibility visibility(int batch_index) const {
    return bounded({query_lengths ? query_lengths[batch_index] : queries,
                    key_lengths ? key_lengths[batch_index] : keys,
                    bands ? bands[2 * int64_t{batch_index}] : static_lower,
                    bands ? bands[2 * int64_t{batch_index} + 1] : static_upper});
  }

 private:
  JAX_ATTN_INLINE Visibility bounded(Visibility raw) const {
    return {clamp(raw.rows, 0, queries), clamp(raw.columns, 0, keys),
            clamp(raw.lower, -queries, keys), clamp(raw.upper, -queries, keys)};
  }
};

struct ForwardBuffers {
  const void* query;
  const void* key;
  const void* value;
  void* out;
  float* lse;
};

struct BackwardBuffers {
  const void* query;
  const void* key;
  const void* value;
  const void* out;
  const float* lse;
  const void* d_out;
  const float* d_lse;  // null when nothing depends on the log-sum-exp
  void* d_query;
  void* d_key;
  void* d_value;
};

}  // namespace jax_attn
