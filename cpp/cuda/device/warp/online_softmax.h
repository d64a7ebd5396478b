// The running softmax of a thread's two rows.
//
// Weights are exp(logit - reference). Any reference gives the same quotient, so it need not be the
// row's maximum: it only has to keep the weights in range. It starts as the first tile's maximum
// and is raised when a tile's weights turn out large. That shows in their sum, which is needed
// anyway, so most tiles search for no maximum and leave the output unscaled.
#pragma once

#include "core/feature_sets.h"
#include "core/softmax.h"
#include "cuda/device/ptx/math.h"
#include "cuda/device/warp/fragment.h"
#include "cuda/device/warp/long_sum.h"

namespace jax_attn::warp {

// What rounding adds to the weight of the score that is a row's reference. That weight is 1 only as
// nearly as a float holds the logit, which is 0.5% at 10^5. So the row's sum counts it as rounded,
// and a row with one dominant key gives exactly that key's value. The backward pass depends on
// that, and the log-sum-exp moves by less than its own rounding.
template <class Element>
JAX_ATTN_DEVICE float rounding_of_top_weight(float score, float factor, float reference) {
  if constexpr (sizeof(Element) == 2) {
    const float weight = ptx::exp2(ptx::fma(score, factor, -reference));
    return ptx::widen<Element>(ptx::pack<Element>(weight, 0.0f), 0) - weight;
  } else {
    return 0.0f;
  }
}

// One fused multiply-add scales a score and subtracts the reference. Under a bias of -1e9 or the
// lowest float the scaled reference is too coarse for that, or overflows. So if `kMayBeFar`, rows
// with such a reference raise it at every tile, and subtract it first.
template <class Element, class Scores, bool kMayBeFar, class Features = Plain>
class OnlineSoftmax {
  static constexpr bool kKeepsMaximum = Features::may_have(kMaxLogits);

  // A far row makes its whole warp subtract first, and that must not change its neighbours' bits.
  static constexpr bool kAlwaysSubtractsFirst = kMayBeFar && Features::may_have(kReproduciblePages);

  // Under a term like ALiBi's, the logits rise with each tile until the diagonal. So after a rise
  // the maximum is searched for at once, without a first pass whose weights would be thrown away.
  static constexpr bool kFollowsRises =
      Features::may_have(kScoreFunction) && !kAlwaysSubtractsFirst;

 public:
  using Weights = Operand<Element, Scores::kColumns>;
  static constexpr bool kIsExact = kMayBeFar;

  // `scale`, which must be positive, turns a score into a logit.
  JAX_ATTN_DEVICE explicit OnlineSoftmax(float scale = 1.0f)
      : factor_(scale * kLog2E), scale_(scale) {}

  // Optional, before anything is absorbed: it spares the first tile a second pass.
  JAX_ATTN_DEVICE void start_at(const Scores& scores) {
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      const float top = quad_maximum(scores.largest_in_row(row));
      reference_[row] = ptx::max(kInitialMaximum, as_reference(top));
      sum_[row] = share_of_rounding(top, row);
    }
  }

  JAX_ATTN_DEVICE void absorb_first(const Scores& scores, Weights& weights) {
    start_at(scores);
    follow_maxima(scores);
    float tile_sum[kThreadRows];
    exponentiate<kMayBeFar>(scores, weights, tile_sum);
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) sum_[row] += tile_sum[row];
  }

  // `out` holds the earlier weights times their values, and follows the reference.
  template <class Out>
  JAX_ATTN_DEVICE void absorb(const Scores& scores, Weights& weights, Out& out) {
    float tile_sum[kThreadRows];
    follow_maxima(scores);
    bool must_raise = kFollowsRises && ptx::any_lane(is_rising_);
    if (must_raise) {
      tile_sum[0] = tile_sum[1] = kInfinity;
    } else {
      exponentiate<kAlwaysSubtractsFirst>(scores, weights, tile_sum);
      must_raise =
          ptx::any_lane(ptx::max(tile_sum[0], tile_sum[1]) > kLargestSum || is_far(0) || is_far(1));
    }
    if (must_raise) {
      raise_reference(scores, tile_sum, out);
      exponentiate<kMayBeFar>(scores, weights, tile_sum);
    }
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) sum_[row] += tile_sum[row];
  }

  // The output's earlier runs (see long_sum.h), and the references that they are relative to.
  template <class Out>
  using EarlierOutput = EarlierRuns<Out::kSize + kThreadRows>;
  using RunEnd = warp::RunEnd<Element, Scores::kColumns>;

  template <class Out>
  JAX_ATTN_DEVICE void end_run(RunEnd end, Out& out, EarlierOutput<Out>& earlier) const {
    earlier.prepare(end);
    float factors[kThreadRows];
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      float& reference = earlier[Out::kSize + row];
      factors[row] = end.is_first() ? 0.0f : ptx::exp2(as_logit(reference - reference_[row]));
      reference = reference_[row];
    }
    earlier.collect(end, 0, out, factors);
  }

  // Returns what normalises the row's output, which is 0 if it saw nothing.
  JAX_ATTN_DEVICE float finish(int row, LogSum& log_sum) const {
    const float sum = quad_sum(sum_[row]);
    log_sum = {reference_[row] * (kMayBeFar ? scale_ : kLn2), ptx::log2(sum) * kLn2};
    return sum == 0.0f ? 0.0f : ptx::reciprocal(sum);
  }

  JAX_ATTN_DEVICE float largest_logit(int row) const
    requires kKeepsMaximum
  {
    return quad_maximum(maxima_[row]) * scale_;
  }

 private:
  // Of one thread's weights in one row of a tile. Far inside float16's range, and low enough that a
  // key that dominates its row becomes the reference, and so gets a weight that rounds exactly.
  static constexpr float kLargestSum = 256.0f;

  // Where a row's maximum grows by this much a tile, most tiles would exceed kLargestSum.
  static constexpr float kSteepCorrection = 1.0f / 8;

  // A base-2 logit that float32 rounds by less than 1e-5.
  static constexpr float kFar = 128.0f;

  JAX_ATTN_DEVICE void follow_maxima(const Scores& scores) {
    if constexpr (kKeepsMaximum) {
#pragma unroll
      for (int row = 0; row < kThreadRows; ++row)
        maxima_[row] = ptx::max(maxima_[row], scores.largest_in_row(row));
    }
  }

  // The reference is a score if it may be far, and otherwise a base-2 logit.
  JAX_ATTN_DEVICE float as_logit(float reference) const {
    return kMayBeFar ? reference * factor_ : reference;
  }
  JAX_ATTN_DEVICE bool is_far(int row) const {
    return kMayBeFar && fabsf(as_logit(reference_[row])) > kFar;
  }

  JAX_ATTN_DEVICE float as_reference(float score) const {
    return kMayBeFar ? score : score * factor_;
  }

  // For each thread of the quad. A far reference is subtracted first, which leaves exactly 1.
  JAX_ATTN_DEVICE float share_of_rounding(float top, int row) const {
    if constexpr (kMayBeFar) return 0.0f;
    return rounding_of_top_weight<Element>(top, factor_, reference_[row]) / kQuadLanes;
  }

  template <bool kSubtractFirst>
  JAX_ATTN_DEVICE void exponentiate(const Scores& scores, Weights& weights,
                                    float (&sums)[kThreadRows]) const {
    Scores unrounded = scores;
    unrounded.for_each([&](float& value, int row, int column) {
      value = ptx::exp2(kSubtractFirst ? (value - reference_[row]) * factor_
                                       : ptx::fma(value, factor_, -as_logit(reference_[row])));
      sums[row] = column == 0 ? value : sums[row] + value;
    });
    weights.round_from(unrounded);
    weights.pin();
  }

  // Only the rows that need it change their reference.
  template <class Out>
  JAX_ATTN_DEVICE void raise_reference(const Scores& scores, const float (&tile_sum)[kThreadRows],
                                       Out& out) {
    float corrections[kThreadRows];
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      const float top = quad_maximum(scores.largest_in_row(row));
      const float candidate = ptx::max(reference_[row], as_reference(top));
      const float raised =
          quad_maximum(tile_sum[row]) > kLargestSum || is_far(row) ? candidate : reference_[row];
      corrections[row] = ptx::exp2(as_logit(reference_[row] - raised));
      const bool rises = raised != reference_[row];
      reference_[row] = raised;
      sum_[row] = sum_[row] * corrections[row] + (rises ? share_of_rounding(top, row) : 0.0f);
    }
    out.scale_rows(corrections);
    is_rising_ = ptx::min(corrections[0], corrections[1]) < kSteepCorrection;
  }

  float factor_;
  float scale_;
  float reference_[kThreadRows] = {kInitialMaximum, kInitialMaximum};
  float sum_[kThreadRows] = {};  // of this thread's columns only, until `finish`
  float maxima_[kThreadRows] = {-kInfinity, -kInfinity};  // likewise, and only if it keeps them
  bool is_rising_ = false;
};

template <class Element, class Scores, class Features>
using SoftmaxFor =
    OnlineSoftmax<Element, Scores, Features::may_have(kBias | kScoreFunction), Features>;

}  // namespace jax_attn::warp
