// The running softmax of a thread's two rows.
#pragma once

#include "core/softmax.h"
#include "cuda/ptx/math.h"
#include "cuda/sm90/register_tile.h"

namespace jax_attn::sm90 {

class OnlineSoftmax {
 public:
  // Turns a tile of scores into weights, exp2(score * factor - maximum), in place.
  template <int kColumns>
  JAX_ATTN_DEVICE void absorb(Accumulator<kColumns>& scores, float factor) {
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      float maximum = ptx::max(maximum_[row], row_maximum(scores, row) * factor);
#ifdef X_THRESHOLD
      if (maximum - maximum_[row] < X_THRESHOLD) maximum = maximum_[row];
#endif
      correction_[row] = ptx::exp2(maximum_[row] - maximum);
      maximum_[row] = maximum;
      sum_[row] *= correction_[row];
    }
    scores.for_each([&](float& score, int row, int) {
      score = ptx::exp2(ptx::fma(score, factor, -maximum_[row]));
      sum_[row] += score;
    });
  }

  // Brings `out` from the previous maximum to the present one. Once a row has met its largest
  // scores the correction is exactly 1, so skipping it for a whole warp changes no bit.
  template <int kColumns>
  JAX_ATTN_DEVICE void rescale(Accumulator<kColumns>& out) const {
#ifdef X_ALWAYS_RESCALE
    out.scale_rows(correction_);
#else
    if (ptx::any_lane(correction_[0] != 1.0f || correction_[1] != 1.0f)) {
      out.scale_rows(correction_);
    }
#endif
  }

  // Divides `out` by the sum of the weights, and gives the rows' natural log-sum-exp. A row that
  // saw nothing gets zeros and -inf.
  template <int kColumns>
  JAX_ATTN_DEVICE void finish(Accumulator<kColumns>& out, float (&lse)[kThreadRows]) const {
    float factors[kThreadRows];
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      float sum = sum_[row];
      sum += ptx::shuffle_xor(sum, 1);
      sum += ptx::shuffle_xor(sum, 2);
      factors[row] = sum == 0.0f ? 0.0f : ptx::reciprocal(sum);
      lse[row] = (maximum_[row] + ptx::log2(sum)) * kLn2;
    }
    out.scale_rows(factors);
  }

 private:
  template <int kColumns>
  JAX_ATTN_DEVICE static float row_maximum(const Accumulator<kColumns>& scores, int row) {
    // Two chains a row hide the latency of one another's comparisons.
    float chains[2] = {scores.at(row, 0), scores.at(row, 1)};
#pragma unroll
    for (int column = 2; column < scores.kThreadColumns; ++column) {
      chains[column % 2] = ptx::max(chains[column % 2], scores.at(row, column));
    }
    float maximum = ptx::max(chains[0], chains[1]);
    maximum = ptx::max(maximum, ptx::shuffle_xor(maximum, 1));
    return ptx::max(maximum, ptx::shuffle_xor(maximum, 2));
  }

  float maximum_[kThreadRows] = {kInitialMaximum, kInitialMaximum};  // of the base-2 logits
  float sum_[kThreadRows] = {};  // of this thread's columns only, until `finish`
  float correction_[kThreadRows];
};

}  // namespace jax_attn::sm90
