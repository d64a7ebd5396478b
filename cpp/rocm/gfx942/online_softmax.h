// The running softmax of a lane's query, and its output.
//
// Weights are exp(logit - reference). The reference need not be the row's maximum: it only has to
// keep them in range. It is raised when a tile's weights turn out large, which shows in their sum.
// So most steps search for no maximum, exchange nothing between lanes and leave the output
// unscaled.
#pragma once

#include "core/partial_results.h"
#include "core/softmax.h"
#include "rocm/gfx942/fragments.h"

namespace jax_attn::gfx942 {

template <class Element, int kHead>
class OnlineSoftmax {
 public:
  WeightedSums<Element, kHead> out;

  // `factor`, which must be positive, turns a score into a base-2 logit.
  template <Rounding kRounding, int kFragments>
  JAX_ATTN_DEVICE void absorb(const Accumulator (&scores)[kFragments], float factor,
                              Operand (&weights)[kFragments]) {
    float tile_sum = exponentiate<kRounding>(scores, factor, weights);
    if (Lanes::any(tile_sum > kLargestSum)) [[unlikely]] {
      raise_reference<kRounding>(scores, factor, tile_sum);
      tile_sum = exponentiate<kRounding>(scores, factor, weights);
    }
    sum_ += tile_sum;
  }

  // These two are for the whole wave, and store only if `exists`.
  JAX_ATTN_DEVICE void store_result(Lane lane, const Problem& problem,
                                    const ForwardBuffers& buffers, ResultRow row, bool exists,
                                    Rounding rounding) const {
    LogSum log_sum;
    float factor = finish(lane, log_sum);
    if (!exists) return;
    factor *= row.complete(problem, log_sum);
    if (lane.quarter == 0) row.store_log_sum(problem, buffers, log_sum);
    out.store(lane, static_cast<Element*>(buffers.out) + row.out_offset(problem),
              problem.value_head_size, factor, rounding);
  }

  JAX_ATTN_DEVICE void store_part(Lane lane, const Problem& problem, PartialResults partials,
                                  int64_t row, bool exists) const {
    LogSum log_sum;
    const float factor = finish(lane, log_sum);
    if (!exists) return;
    if (lane.quarter == 0) partials.log_sums[row] = log_sum;
    out.store_unrounded(lane, partials.outs + row * problem.value_head_size,
                        problem.value_head_size, factor);
  }

 private:
  // Of one lane's weights in a tile. Far inside float16's range, and low enough that a key that
  // dominates its row becomes the reference, and so gets a weight that rounds exactly.
  static constexpr float kLargestSum = 256.0f;

  // A NaN that the rounding loses still reaches the output, through the sum.
  template <Rounding kRounding, int kFragments>
  JAX_ATTN_DEVICE float exponentiate(const Accumulator (&scores)[kFragments], float factor,
                                     Operand (&weights)[kFragments]) const {
    float sum = -0.0f;
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      Accumulator unrounded;
#pragma unroll
      for (int j = 0; j < kLaneElements; ++j) {
        unrounded[j] = isa::exp2(isa::fma(scores[i][j], factor, -reference_));
        sum += unrounded[j];
      }
      weights[i] = to_operand<Element, NaNs::kMayBeLost>(unrounded, kRounding);
    }
    return sum;
  }

  // Only the rows that need it change their reference.
  template <Rounding kRounding, int kFragments>
  JAX_ATTN_DEVICE void raise_reference(const Accumulator (&scores)[kFragments], float factor,
                                       float tile_sum) {
    const Lane lane = Lane::unhoisted();
    float top = -kInfinity;
#pragma unroll
    for (int i = 0; i < kFragments * kLaneElements; ++i)
      top = isa::max(top, scores[i / kLaneElements][i % kLaneElements]);
    top = lane.row_maximum(top);
    const bool rises = lane.row_maximum(tile_sum) > kLargestSum && top * factor > reference_;
    const float raised = rises ? top * factor : reference_;
    const float correction = isa::exp2(reference_ - raised);
    reference_ = raised;
    sum_ *= correction;
    if (kRounding != Rounding::kTowardZero && rises && lane.quarter == 0) {
      // The top weight is 1 only as nearly as a float holds its logit. It counts as rounded, so
      // that a row with one dominant key gives exactly that key's value.
      const float weight = isa::exp2(isa::fma(top, factor, -raised));
      const Operand rounded = to_operand<Element, NaNs::kMayBeLost>(Accumulator{weight}, kRounding);
      sum_ += widen<Element>(rounded.x, 0) - weight;
    }
    out.scale(correction);
  }

  // Returns what normalises the output, which is 0 if the row saw nothing.
  JAX_ATTN_DEVICE float finish(Lane lane, LogSum& log_sum) const {
    const float sum = lane.row_sum(sum_);
    log_sum = {reference_ * kLn2, isa::log2(sum) * kLn2};
    return sum == 0.0f ? 0.0f : isa::reciprocal(sum);
  }

  float reference_ = kInitialMaximum;  // a base-2 logit
  float sum_ = 0.0f;                   // of this lane's keys only, until `finish`
};

}  // namespace jax_attn::gfx942
