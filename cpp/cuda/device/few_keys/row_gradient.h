// The softmax and its gradient for a warp that has whole rows of scores.
//
//   P = softmax(logits)      delta = sum(P * dP) - d_lse      dS = P * (dP - delta)
//
// Neither the output nor the log-sum-exp is read. So a row of dS sums to what it should, and needs
// no correction by core/centring.h.
#pragma once

#include "cuda/device/few_keys/logits.h"

namespace jax_attn::few_keys {

template <class Element, class Scores>
class RowGradient {
  using ScoreTile = warp::ScoreTile<Scores, Side::kQueries>;

 public:
  JAX_ATTN_DEVICE RowGradient(const BackwardBuffers& buffers, const ScoreTile& place)
      : buffers_(buffers), place_(place), problem_(place.problem) {}

  // Turns the results of `make_logits` into P.
  JAX_ATTN_DEVICE void normalise(Scores& scores, float scale) {
    const float magnitude = warp::remaining_scale<Features>(problem_, scale).magnitude;
    float tops[warp::kThreadRows], factors[warp::kThreadRows] = {};
#pragma unroll
    for (int row = 0; row < warp::kThreadRows; ++row)
      tops[row] = ptx::max(kInitialMaximum, warp::quad_maximum(scores.largest_in_row(row)));
    scores.for_each([&](float& value, int row, int) {
      value = ptx::exp2((value - tops[row]) * (magnitude * kLog2E));
      factors[row] += value;
    });
#pragma unroll
    for (int row = 0; row < warp::kThreadRows; ++row) {
      const float sum = warp::quad_sum(factors[row]);
      factors[row] = sum == 0.0f ? 0.0f : ptx::reciprocal(sum);
      if (problem_.sinks) {
        LogSum log_sum{tops[row] * magnitude, ptx::log2(sum) * kLn2};
        factors[row] *= log_sum.join(problem_.sink(place_.sequence.batch, place_.head));
      }
      has_weight_[row] = factors[row] != 0.0f;
    }
    scores.scale_rows(factors);
  }

  // Turns dP into dS, times float16's gain, and takes out of P what dropout removed.
  JAX_ATTN_DEVICE void differentiate(Scores& weights, Scores& d_weights, warp::ElementBits visible,
                                     warp::ElementBits kept) {
    const float gain = buffers_.template gain_in<Element>(place_.sequence.batch);
    if (hides_any<Scores>(visible & kept)) warp::keep_only(d_weights, visible & kept, 0.0f);
    d_weights.for_each([&](float& value, int row, int column) {
      deltas_[row] = ptx::fma(weights.at(row, column), value, deltas_[row]);
    });
    const float both_gains = problem_.dropout.gain * gain;
    float shifts[warp::kThreadRows];
#pragma unroll
    for (int row = 0; row < warp::kThreadRows; ++row) {
      shifts[row] = deltas_[row] = warp::quad_sum(deltas_[row]) * both_gains;
      // The cotangent of an infinite log-sum-exp may well be NaN.
      if (buffers_.d_lse && has_weight_[row]) shifts[row] -= buffers_.d_lse[offset(row)] * gain;
    }
    d_weights.for_each([&](float& value, int row, int column) {
      value = weights.at(row, column) * ptx::fma(value, both_gains, -shifts[row]);
    });
    if (Features::has_dropout(problem_)) warp::keep_only(weights, kept, 0.0f);
  }

  // For the gradient of the sinks, also where `differentiate` has not been called. In a row whose
  // keys have no weight, a finite sink still has a log-sum-exp.
  JAX_ATTN_DEVICE void store_deltas() const {
    if (!buffers_.delta || warp::lane_in_quad() != 0) return;
    const int batch = place_.sequence.batch;
    const bool has_sink = problem_.sinks && fabsf(problem_.sink(batch, place_.head)) < kInfinity;
#pragma unroll
    for (int row = 0; row < warp::kThreadRows; ++row) {
      if (!Interval{0, place_.sequence.queries.size()}.contains(place_.first_row +
                                                                warp::fragment_row(row)))
        continue;
      const float d_lse = buffers_.d_lse && has_sink ? buffers_.d_lse[offset(row)] : 0.0f;
      ptx::store_global(buffers_.delta + offset(row), deltas_[row] - d_lse * buffers_.gain(batch));
    }
  }

 private:
  JAX_ATTN_DEVICE int64_t offset(int row) const {
    return problem_.row_offset(place_.sequence, place_.head) + place_.first_row +
           warp::fragment_row(row);
  }

  const BackwardBuffers& buffers_;
  const ScoreTile& place_;
  const Problem& problem_;
  bool has_weight_[warp::kThreadRows] = {};
  float deltas_[warp::kThreadRows] = {};
};

// An offset that all keys share cancels in dQ only as nearly as dS is exact. So that product takes
// dS as two terms: rounded, and what that lost.
template <class Scores, class Operand>
JAX_ATTN_DEVICE void split_in_two(Scores& d_scores, Operand (&terms)[2]) {
  terms[0].round_from(d_scores);
  d_scores.for_each([&](float& value, int row, int column) { value -= terms[0].at(row, column); });
  terms[1].round_from(d_scores);
}

}  // namespace jax_attn::few_keys
