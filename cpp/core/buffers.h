// The arrays that each pass reads and writes, besides the problem's own.
#pragma once

#include <cfloat>
#include <cstdint>
#include <type_traits>

#include "core/element.h"
#include "core/portability.h"
#include "core/problem.h"
#include "core/score_operands.h"
#include "core/softmax.h"

namespace jax_attn {

struct ForwardBuffers {
  const void* query;
  const void* key;
  const void* value;
  void* out;
  float* lse;
  float* lse_remainder;  // only if the logits may be far; see LogSum
  float* max_logits;     // of the log-sum-exp's shape; null unless wanted
};

// (parts, batch, heads, rows, columns). The caller adds up the parts. The batch and the heads are
// the bias's. Where the bias has a single row or column, this has up to kFold, into which the
// positions are folded by their remainder, and which the caller adds up too.
struct BiasGradient {
  static constexpr int kFold = 64;

  void* data;  // null unless the gradient is wanted
  ElementType type;
  int parts;
  Broadcast shape;
};

// Sums over a row's keys, where a nonlinear score mod (score_hook.h) multiplies dS by its slope.
struct alignas(8) SlopeSums {
  float lost;   // what that took from dS
  float slope;  // the slope's mean, by the row's weights
};

// The arrays of centring.h. A program that was exported without them has its dQ uncorrected.
struct Centring {
  static constexpr int32_t kNone = -1;

  float* row_sums;           // of the log-sum-exp's shape
  SlopeSums* slope_sums;     // likewise, with a nonlinear score mod only
  void* centres;             // (batch, count, key heads, head size) elements
  int32_t* centre_of_query;  // (batch, key heads, queries): an index below `count`, or kNone
  int count;
  bool is_taken_from_keys;  // for the product with dS, so a sequence has just one centre

  JAX_ATTN_INLINE explicit operator bool() const { return row_sums != nullptr; }

  JAX_ATTN_INLINE Layout layout(const Problem& problem) const {
    return {problem.batch, count, problem.key_heads, problem.head_size};
  }

  template <class Element>
  JAX_ATTN_INLINE Element* at(const Problem& problem, int batch, int index, int key_head) const {
    return static_cast<Element*>(centres) + layout(problem).offset(batch, index, key_head);
  }

  // Where a sequence begins in `centre_of_query`.
  JAX_ATTN_INLINE static int64_t first_query(const Problem& problem, const Sequence& sequence,
                                             int key_head) {
    return (int64_t{sequence.batch} * problem.key_heads + key_head) * problem.queries +
           sequence.queries.begin;
  }
};

struct BackwardBuffers {
  const void* query;
  const void* key;
  const void* value;
  const void* out;
  const float* lse;
  const float* lse_remainder;  // only if the logits may be far
  const void* d_out;
  const float* d_lse;  // null when nothing depends on the log-sum-exp
  void* d_query;
  void* d_key;
  void* d_value;
  float* delta;  // null unless wanted, for the gradient of the sinks
  BiasGradient d_bias;
  Centring centring;

  // These have one entry for each of the batch, or are null.

  // A power of two that brings dS into the range of float16. Delta and the row sums have it too.
  const float* gains;

  // With a traced scale, what the caller wants in its place in dQ. That is the scale itself, unless
  // it is so small that the scale's own gradient could not be derived from the result.
  const float* query_gradient_scales;

  // With a score function.
  const uint8_t* has_far_rows;                // one flag: whether any row needs its remainder
  float* d_captures[Function::kMaxCaptures];  // null for those that are not wanted

  JAX_ATTN_INLINE bool uses_remainders() const {
    return lse_remainder && (!has_far_rows || *has_far_rows);
  }

  JAX_ATTN_INLINE bool has_capture_gradients() const {
    bool has_any = false;
    for (const float* gradient : d_captures) has_any |= gradient != nullptr;
    return has_any;
  }

  JAX_ATTN_INLINE float gain(int batch) const { return gains ? gains[batch] : 1.0f; }

  // The same as a constant, for the main loops of the types that never have one.
  template <class Element>
  JAX_ATTN_INLINE float gain_in(int batch) const {
    return std::is_same_v<Element, Float16> ? gain(batch) : 1.0f;
  }

  // Exact, for a power of two.
  JAX_ATTN_INLINE static float inverse_of(float gain) {
    constexpr uint32_t kTwiceOne = 0x7f000000;
    return __builtin_bit_cast(float, kTwiceOne - __builtin_bit_cast(uint32_t, gain));
  }

  // What turns the sum of dS K into `d_query`. A traced scale that comes without
  // `query_gradient_scales` is left to the caller.
  JAX_ATTN_INLINE float query_gradient_factor(const Problem& problem, int batch) const {
    const float fixed = problem.scales ? 1.0f : problem.static_scale;
    return (query_gradient_scales ? query_gradient_scales[batch] : fixed) * inverse_of(gain(batch));
  }
};

// Forward-mode derivatives: from the tangents of the inputs to those of the results.
struct TangentBuffers {
  const void* query;
  const void* key;
  const void* value;
  const float* lse;
  const void* d_query;
  const void* d_key;
  const void* d_value;
  void* d_out;
  float* d_lse;
};

// What the softmax's gradient needs of one query.
//
//   weight  = exp2(logit * log2(e) - normaliser), with remainders after subtracting `far_reference`
//   d_logit = weight * (d_weight - delta)
struct RowStatistics {
  float normaliser = kInfinity;  // of a row that saw nothing, whose weights then all come out as 0
  float delta = 0.0f;

  JAX_ATTN_INLINE static float far_reference(float lse) { return greater(lse, -FLT_MAX); }

  JAX_ATTN_INLINE bool is_empty() const { return normaliser == kInfinity; }

  // Where the log-sum-exp is infinite, no key has weight. Its cotangent may well be NaN there, and
  // must not spread.
  JAX_ATTN_INLINE static RowStatistics before_dot(const BackwardBuffers& buffers, int64_t row) {
    const float lse = buffers.lse[row];
    const float remainder = buffers.uses_remainders() ? buffers.lse_remainder[row] : lse;
    const float d_lse = buffers.d_lse ? buffers.d_lse[row] : 0.0f;
    if (fabsf(lse) == kInfinity) return {};
    return {remainder * kLog2E, -d_lse};
  }

  // Completes `delta` with the row's sum of out * d_out.
  JAX_ATTN_INLINE RowStatistics with_dot(float dot, float gain) const {
    return {normaliser, is_empty() ? 0.0f : (delta + dot) * gain};
  }
};

}  // namespace jax_attn
