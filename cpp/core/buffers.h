// The arrays that the forward and the backward pass read and write, besides the problem's own.
#pragma once

#include <cfloat>
#include <cstdint>

#include "core/element.h"
#include "core/portability.h"
#include "core/score_operands.h"
#include "core/softmax.h"

namespace jax_attn {

struct ForwardBuffers {
  const void* query;
  const void* key;
  const void* value;
  void* out;
  float* lse;
  float* lse_remainder;  // with a bias only; see LogSum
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

struct BackwardBuffers {
  const void* query;
  const void* key;
  const void* value;
  const void* out;
  const float* lse;
  const float* lse_remainder;  // with a bias only
  const void* d_out;
  const float* d_lse;  // null when nothing depends on the log-sum-exp
  void* d_query;
  void* d_key;
  void* d_value;
  float* delta;  // null unless wanted, for the gradient of the sinks
  BiasGradient d_bias;
};

// What the softmax's gradient needs of one query.
//
//   weight  = exp2(logit * log2(e) - normaliser), with a bias after subtracting `bias_reference`
//   d_logit = weight * (d_weight - delta)
struct RowStatistics {
  float normaliser = kInfinity;  // of a row that saw nothing, whose weights then all come out as 0
  float delta = 0.0f;

  JAX_ATTN_INLINE static float bias_reference(float lse) { return greater(lse, -FLT_MAX); }

  // Where the log-sum-exp is -inf its cotangent may well be NaN, and must not spread.
  JAX_ATTN_INLINE static RowStatistics before_dot(const BackwardBuffers& buffers, int64_t row) {
    const float lse = buffers.lse[row];
    const float remainder = buffers.lse_remainder ? buffers.lse_remainder[row] : lse;
    const float d_lse = buffers.d_lse ? buffers.d_lse[row] : 0.0f;
    if (lse == -kInfinity) return {};
    return {remainder * kLog2E, -d_lse};
  }

  // Completes `delta` with the row's sum of out * d_out.
  JAX_ATTN_INLINE RowStatistics with_dot(float dot) const {
    return {normaliser, normaliser == kInfinity ? 0.0f : delta + dot};
  }
};

}  // namespace jax_attn
