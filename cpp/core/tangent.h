// The tangent of attention, in one pass. With the log-sum-exp known there is no running maximum:
//
//   dS = scale * (dQ K' + Q dK')      d_lse = sum(P * dS)      dO = (P * dS) V + P dV - d_lse * O
//
// An offset that all keys share gives a row of dS a large common part, which cancels in dO only as
// nearly as P * dS and O are exact. So the kernels take dS less a reference: its mean, by the
// weights, in the first tile in which the row has any.
#pragma once

#include "core/portability.h"
#include "core/problem.h"

namespace jax_attn {

// What one row has summed, and what follows from that at its end.
struct TangentRow {
  // A tile with less gives no reference, and what it adds without one is lost in rounding.
  static constexpr float kLeastWeight = 1e-20f;

  float reference;
  float sum;          // of P * (dS - reference)
  float rounded_sum;  // of the same terms, as they entered the product with V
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

  // So many times the output is still to be subtracted from the sum of the products.
  JAX_ATTN_INLINE float share_of_output() const { return rounded_sum - reference * sink_weight; }
};

}  // namespace jax_attn
