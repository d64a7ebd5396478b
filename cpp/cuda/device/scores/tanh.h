// score -> tanh(score * slope), for a whole tile and to the accuracy of float32.
#pragma once

#include "core/softmax.h"
#include "cuda/device/warp/fragment.h"

namespace jax_attn::warp {

template <class Scores>
JAX_ATTN_DEVICE bool any_exceeds(Scores& scores, float slope, float limit) {
  // Four chains hide the latency of one another's comparisons.
  float chains[kThreadRows][2] = {};
  scores.for_each([&](float& score, int row, int column) {
    chains[row][column % 2] = ptx::max(chains[row][column % 2], fabsf(score));
  });
  const float largest =
      ptx::max(ptx::max(chains[0][0], chains[0][1]), ptx::max(chains[1][0], chains[1][1]));
  return ptx::any_lane(largest * fabsf(slope) > limit);
}

// Its error is absolute, about 1e-7, and so is small only beside a large result.
JAX_ATTN_DEVICE float tanh_by_exponential(float score, float slope) {
  return ptx::fma(ptx::reciprocal(1.0f + ptx::exp2(score * (2.0f * kLog2E * slope))), -2.0f, 1.0f);
}

// For any slope.
template <class Scores>
JAX_ATTN_DEVICE void take_tanh(Scores& scores, float slope) {
  const auto by_polynomial = [](float x) { return x * TanhPolynomial::over_argument(x * x); };
  if (!any_exceeds(scores, slope, TanhPolynomial::kLimit)) {
    return scores.for_each([&](float& score, int, int) { score = by_polynomial(score * slope); });
  }
  scores.pin();  // or the polynomials would be taken before the branch, into a second tile
  scores.for_each([&](float& score, int, int) {
    const float x = score * slope, far = tanh_by_exponential(score, slope), near = by_polynomial(x);
    score = fabsf(x) > TanhPolynomial::kLimit ? far : near;
  });
}

// Two instructions fewer an element, which is a quarter of the cost. The polynomial is a
// degree lower, for a smaller range, and has the slope's powers in its coefficients.
template <class Scores>
JAX_ATTN_DEVICE void take_tanh_of_usual_slope(Scores& scores, float slope) {
  constexpr float kLimit = 0.35f;  // the relative error is 4e-8
  constexpr float kCoefficients[] = {-3.333266316e-1f, 1.329982529e-1f, -4.914849535e-2f};
  if (any_exceeds(scores, slope, kLimit)) {
    return scores.for_each(
        [&](float& score, int, int) { score = tanh_by_exponential(score, slope); });
  }
  const float square = slope * slope, cube = square * slope;
  const float third = kCoefficients[0] * cube, fifth = kCoefficients[1] * cube * square;
  const float seventh = kCoefficients[2] * cube * square * square;
  scores.for_each([&](float& score, int, int) {
    const float u = score * score;
    score *= ptx::fma(ptx::fma(ptx::fma(seventh, u, fifth), u, third), u, slope);
  });
}

}  // namespace jax_attn::warp
