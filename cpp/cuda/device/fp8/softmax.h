// The running softmax of a thread's two rows, with FP8 weights.
//
// E4M3 has little range to spare, so unlike warp::OnlineSoftmax this follows the maximum closely.
// It rescales only when a vote finds that some row needs it. In all other rows the factor is
// exactly 1, so a row's bits do not depend on its neighbours.
#pragma once

#include <cfloat>

#include "core/softmax.h"
#include "cuda/device/fp8/queries.h"

namespace jax_attn::fp8 {

using Scores = warp::Accumulator<kTileKeys>;
using Weights = warp::Operand<Float8, kTileKeys>;

// What makes a tile's scores base-2 logits. Never zero, which would turn a hidden score into NaN.
struct LogitFactors {
  float of[kThreadRows];

  JAX_ATTN_DEVICE LogitFactors(const RowTerms& terms, float key_scale)
      : of{ptx::fma(terms.factors[0], key_scale, FLT_MIN),
           ptx::fma(terms.factors[1], key_scale, FLT_MIN)} {}
};

class Softmax {
 public:
  // The first half of a tile. `out` holds the earlier weights times their values.
  template <class Out>
  JAX_ATTN_DEVICE void follow_maxima(const Scores& scores, LogitFactors factors, Out& out) {
    float peaks[kThreadRows];
    find_peaks(scores, peaks);
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) peaks[row] *= factors.of[row];
    if (ptx::any_lane(needs_raising(0, peaks[0]) || needs_raising(1, peaks[1])))
      raise_maxima(peaks, out);
  }

  // The second half. After `kEarlyColumns` of a thread's, it calls `announce(a sum of them)`.
  template <int kEarlyColumns = 0, class Announce = void (*)(float)>
  JAX_ATTN_DEVICE void exponentiate(Scores& scores, LogitFactors factors, Weights& weights,
                                    Announce announce = nullptr) {
    // From the last, as the conversion fills a register from its upper half.
#pragma unroll
    for (int done = 1; done <= Scores::kThreadColumns; ++done) {
#pragma unroll
      for (int row = 0; row < kThreadRows; ++row) {
        float& value = scores.at(row, Scores::kThreadColumns - done);
        value = ptx::exp2(ptx::fma(value, factors.of[row], kLog2OfPeak - maxima_[row]));
        sums_[row] += value;
      }
      if (done == kEarlyColumns) announce(sums_[0] + sums_[1]);
    }
    weights.round_from(scores);
  }

  // A base-2 logit.
  JAX_ATTN_DEVICE float maximum(int row) const { return maxima_[row]; }

  // Of the weights before they were rounded.
  JAX_ATTN_DEVICE float row_sum(int row) const { return warp::quad_sum(sums_[row]); }

  // The natural logit that has a weight of 1.
  JAX_ATTN_DEVICE float reference(int row) const { return (maxima_[row] - kLog2OfPeak) * kLn2; }

 private:
  // The largest weight is the largest power of two in E4M3.
  static constexpr float kLog2OfPeak = 8.0f;

  // The maximum's own weight is exact, which matters where one key dominates its row. In a row
  // whose weights already sum to many peaks, a new one may pass the peak up to 448, the end of
  // E4M3.
  JAX_ATTN_DEVICE bool needs_raising(int row, float peak) const {
    constexpr float kLog2OfHeadroom = 0.8f, kSpreadSum = 4 * 256.0f;  // of a thread's columns
    return peak > maxima_[row] + (sums_[row] > kSpreadSum ? kLog2OfHeadroom : 0.0f);
  }

  // This thread's largest scores. Once no maximum is negative, no negative score matters, and all
  // others are ordered like their bits, which can be compared three at a time.
  JAX_ATTN_DEVICE void find_peaks(const Scores& scores, float (&peaks)[kThreadRows]) const {
    if (has_negative_maximum_) {
#pragma unroll
      for (int row = 0; row < kThreadRows; ++row) peaks[row] = scores.largest_in_row(row);
      return;
    }
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      float chains[2] = {scores.at(row, 0), scores.at(row, 1)};
#pragma unroll
      for (int column = 2; column < Scores::kThreadColumns; column += 2) {
        float& chain = chains[column / 2 % 2];
        chain = ptx::max_as_integers(chain, scores.at(row, column), scores.at(row, column + 1));
      }
      peaks[row] = ptx::max(chains[0], chains[1]);
    }
  }

  template <class Out>
  JAX_ATTN_DEVICE void raise_maxima(const float (&peaks)[kThreadRows], Out& out) {
    float corrections[kThreadRows];
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      const float raised =
          warp::quad_maximum(needs_raising(row, peaks[row]) ? peaks[row] : maxima_[row]);
      corrections[row] = ptx::exp2(maxima_[row] - raised);
      maxima_[row] = raised;
      sums_[row] *= corrections[row];
    }
    out.scale_rows(corrections);
    has_negative_maximum_ = ptx::any_lane(maxima_[0] < 0.0f || maxima_[1] < 0.0f);
  }

  bool has_negative_maximum_ = true;  // in any row of the warp
  float maxima_[kThreadRows] = {kInitialMaximum, kInitialMaximum};
  float sums_[kThreadRows] = {};  // of this thread's columns only
};

}  // namespace jax_attn::fp8
