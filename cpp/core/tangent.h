// The tangent of attention, in one pass. With the log-sum-exp known there is no running maximum:
//
//   dS = scale * (dQ K' + Q dK')      d_lse = sum(P * dS)      dO = (P * dS) V + P dV - d_lse * O
//
// The last term cancels much of the first, so both must be exact. The kernels therefore sum O = P V
// again, in float32, and do not read the rounded output. And they take dS less a reference, as an
// offset that all keys share gives its rows a large common part. That is a row's mean, by the
// weights, in the first tile in which it has any.
#pragma once

#include "core/portability.h"
#include "core/problem.h"

namespace jax_attn {

// What one row has summed, and what follows from that at its end.
struct TangentRow {
  // A tile with less gives no reference, and what it adds without one is lost in rounding.
  static constexpr float kLeastWeight = 1e-20f;

  float reference;
  float sum;             // of P * (dS - reference)
  float rounded_sum;     // of the same terms, as they entered the product with V
  float rounded_weight;  // likewise, of P
  float sink_weight;

  JAX_ATTN_INLINE static float sink_weight_of(const Problem& problem, int batch, int head,
                                              float lse) {
    if (!problem.sinks) return 0.0f;
    return fabsf(lse) == kInfinity ? 1.0f : quick_exp(problem.sink(batch, head) - lse);
  }

  // Base 2. No key has weight in a row whose log-sum-exp is infinite.
  JAX_ATTN_INLINE static float normaliser(float lse) {
    return fabsf(lse) == kInfinity ? kInfinity : lse * kLog2E;
  }

  JAX_ATTN_INLINE float d_lse() const { return sum + reference * (1.0f - sink_weight); }

  // So many times the sum of P V is still to be subtracted from that of the other two products.
  JAX_ATTN_INLINE float share_of_output() const {
    if (rounded_weight == 0.0f) return 0.0f;
    return (rounded_sum - reference * sink_weight) * ((1.0f - sink_weight) / rounded_weight);
  }
};

}  // namespace jax_attn
