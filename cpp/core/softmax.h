// The scalar arithmetic of the online softmax. Kernels work in base 2, as the hardware does.
#pragma once

#include <cfloat>

#include "core/portability.h"

namespace jax_attn {

// Finite, so that a row that has seen nothing yet never computes inf - inf.
inline constexpr float kInitialMaximum = -FLT_MAX;

// scale * log2(e), split into a sign and a positive magnitude. Kernels take the maximum of raw
// scores and mask them with -inf, and both survive only a positive factor.
struct LogitScale {
  float sign;  // 1, -1 or 0
  float magnitude;

  JAX_ATTN_INLINE static LogitScale from(float scale) {
    const float factor = scale * kLog2E;
    if (-FLT_MIN < factor && factor < FLT_MIN) return {0.0f, 1.0f};
    return factor < 0.0f ? LogitScale{-1.0f, -factor} : LogitScale{1.0f, factor};
  }
};

// The base-2 logarithm that the backward pass subtracts from a row's logits. It is +inf for a row
// that saw nothing, whose weights then all come out as zero.
JAX_ATTN_INLINE float log2_normaliser(float lse) {
  return lse == -kInfinity ? kInfinity : lse * kLog2E;
}

}  // namespace jax_attn
