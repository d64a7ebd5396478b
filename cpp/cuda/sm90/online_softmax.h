// The running softmax of a thread's two rows.
//
// Weights are exp2(logit - reference). Any reference gives the same quotient, so it need not be the
// row's maximum: it only has to keep the weights in range. It starts as the first tile's maximum
// and is raised when a tile's weights turn out large. That shows in their sum, which is needed
// anyway, so most tiles search for no maximum and leave the output unscaled.
#pragma once

#include "core/softmax.h"
#include "cuda/ptx/math.h"
#include "cuda/sm90/register_tile.h"

namespace jax_attn::sm90 {

template <class Element, int kKeys>
class OnlineSoftmax {
 public:
  using Scores = Accumulator<kKeys>;
  using Weights = RegisterOperand<Element, kKeys>;

  // `factor`, which must be positive, turns a score into a base-2 logit.
  JAX_ATTN_DEVICE explicit OnlineSoftmax(float factor) : factor_(factor) {}

  JAX_ATTN_DEVICE void absorb_first(const Scores& scores, Weights& weights) {
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      reference_[row] = ptx::max(kInitialMaximum, largest_logit(scores, row));
    }
    exponentiate(scores, weights, sum_);
  }

  // `out` holds the earlier weights times their values, and follows the reference.
  template <int kColumns>
  JAX_ATTN_DEVICE void absorb(const Scores& scores, Weights& weights, Accumulator<kColumns>& out) {
    float tile_sum[kThreadRows];
    exponentiate(scores, weights, tile_sum);
    if (ptx::any_lane(ptx::max(tile_sum[0], tile_sum[1]) > kLargestSum)) {
      raise_reference(scores, tile_sum, out);
      exponentiate(scores, weights, tile_sum);
    }
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) sum_[row] += tile_sum[row];
  }

  // Divides `out` by the sum of the weights, and gives the rows' natural log-sum-exp. A row that
  // saw nothing gets zeros and -inf.
  template <int kColumns>
  JAX_ATTN_DEVICE void finish(Accumulator<kColumns>& out, float (&lse)[kThreadRows]) const {
    float factors[kThreadRows];
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      const float sum = over_quad(sum_[row], [](float a, float b) { return a + b; });
      factors[row] = sum == 0.0f ? 0.0f : ptx::reciprocal(sum);
      lse[row] = (reference_[row] + ptx::log2(sum)) * kLn2;
    }
    out.scale_rows(factors);
  }

 private:
  // Of one thread's weights in one row of a tile. Far inside float16's range, and low enough that a
  // key that dominates its row becomes the reference, and so gets a weight that rounds exactly.
  static constexpr float kLargestSum = 256.0f;

  template <class Combine>
  JAX_ATTN_DEVICE static float over_quad(float value, Combine combine) {
    value = combine(value, ptx::shuffle_xor(value, 1));
    return combine(value, ptx::shuffle_xor(value, 2));
  }

  JAX_ATTN_DEVICE static float quad_maximum(float value) {
    return over_quad(value, [](float a, float b) { return ptx::max(a, b); });
  }

  JAX_ATTN_DEVICE float largest_logit(const Scores& scores, int row) const {
    // Two chains a row hide the latency of one another's comparisons.
    float chains[2] = {scores.at(row, 0), scores.at(row, 1)};
#pragma unroll
    for (int column = 2; column < Scores::kThreadColumns; ++column) {
      chains[column % 2] = ptx::max(chains[column % 2], scores.at(row, column));
    }
    return quad_maximum(ptx::max(chains[0], chains[1])) * factor_;
  }

  JAX_ATTN_DEVICE void exponentiate(const Scores& scores, Weights& weights,
                                    float (&sums)[kThreadRows]) const {
    Scores unrounded = scores;
    unrounded.for_each([&](float& value, int row, int column) {
      value = ptx::exp2(ptx::fma(value, factor_, -reference_[row]));
      sums[row] = column == 0 ? value : sums[row] + value;
    });
    weights.round_from(unrounded);
    weights.pin();
  }

  // Only the rows that need it change, so that no row's rounding depends on its neighbours.
  template <int kColumns>
  JAX_ATTN_DEVICE void raise_reference(const Scores& scores, const float (&tile_sum)[kThreadRows],
                                       Accumulator<kColumns>& out) {
    float corrections[kThreadRows];
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      const float largest = largest_logit(scores, row);
      const float raised = quad_maximum(tile_sum[row]) > kLargestSum ? largest : reference_[row];
      corrections[row] = ptx::exp2(reference_[row] - raised);
      reference_[row] = raised;
      sum_[row] *= corrections[row];
    }
    out.scale_rows(corrections);
  }

  float factor_;
  float reference_[kThreadRows] = {};
  float sum_[kThreadRows] = {};  // of this thread's columns only, until `finish`
};

}  // namespace jax_attn::sm90
