// The scalar arithmetic of the online softmax. Kernels exponentiate in base 2, as the hardware
// does.
#pragma once

#include <cfloat>
#include <cmath>

#include "core/portability.h"

namespace jax_attn {

// Finite, so that a row that has seen nothing yet never computes inf - inf.
inline constexpr float kInitialMaximum = -FLT_MAX;

// A scale, split into a sign and a positive magnitude. Kernels take the maximum of raw scores and
// mask them with -inf, and both survive only a positive factor.
struct LogitScale {
  float sign;  // 1, -1 or 0
  float magnitude;

  JAX_ATTN_INLINE static LogitScale from(float scale) {
    if (-FLT_MIN < scale && scale < FLT_MIN) return {0.0f, 1.0f};
    return scale < 0.0f ? LogitScale{-1.0f, -scale} : LogitScale{1.0f, scale};
  }
};

// A row's natural log-sum-exp, as two terms. Under a bias of -1e9 the first swallows the second,
// and weights taken from their float32 sum would add up to the number of keys.
struct alignas(8) LogSum {
  float reference;
  float log_of_sum;  // -inf for a row that saw nothing

  JAX_ATTN_INLINE float total() const { return reference + log_of_sum; }

  JAX_ATTN_INLINE float remainder() const {
    return fabsf(total()) == kInfinity ? 0.0f : (reference - total()) + log_of_sum;
  }

  // Adds one more logit, and returns the share of the weight that is left to the earlier ones.
  JAX_ATTN_INLINE float join(float sink) {
    if (sink == -kInfinity) return 1.0f;
    const float lead = (sink - reference) - log_of_sum;
    const float smaller = expf(-fabsf(lead));
    if (lead > 0.0f) reference = sink, log_of_sum = 0.0f;
    log_of_sum += log1pf(smaller);
    return (lead > 0.0f ? smaller : 1.0f) / (1.0f + smaller);
  }
};

// A GPU's tanh instruction is too coarse for a float32 log-sum-exp. Small arguments, which are
// nearly all, take this polynomial instead, and the others 1 - 2 / (1 + exp(2 x)).
struct TanhPolynomial {
  static constexpr float kLimit = 0.55f;

  // tanh(x) / x from x squared, to a relative 4e-8 within the limit. For floats and their vectors.
  template <class T>
  JAX_ATTN_INLINE static T over_argument(T square) {
    const T high = (1.643757525e-2f * square - 5.267181054e-2f) * square + 1.332072501e-1f;
    return (high * square - 3.333294663e-1f) * square + 1.0f;
  }
};

}  // namespace jax_attn
