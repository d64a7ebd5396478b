// score -> tanh(score * slope), where the slope is scale / cap. The cap is then the scale.
#pragma once

#include <type_traits>

#include "core/score_operands.h"
#include "cuda/warp/fragment.h"
#include "gpu/features.h"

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
  const auto by_polynomial = [](float x) { return x * SoftCap::tanh_over_argument(x * x); };
  if (!any_exceeds(scores, slope, SoftCap::kPolynomialLimit)) {
    return scores.for_each([&](float& score, int, int) { score = by_polynomial(score * slope); });
  }
  scores.pin();  // or the polynomials would be taken before the branch, into a second tile
  scores.for_each([&](float& score, int, int) {
    const float x = score * slope, far = tanh_by_exponential(score, slope), near = by_polynomial(x);
    score = fabsf(x) > SoftCap::kPolynomialLimit ? far : near;
  });
}

// Two instructions fewer an element, which is a quarter of the cap's cost. The polynomial is a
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

template <class Features, class Scores>
JAX_ATTN_DEVICE void apply_soft_cap(const Problem& problem, Scores& scores, float scale) {
  if constexpr (std::is_same_v<Features, gpu::Capped>) {
    take_tanh_of_usual_slope(scores, problem.soft_cap_slope(problem.static_scale));
  } else if (Features::has(problem, gpu::kSoftCap)) {
    take_tanh(scores, problem.soft_cap_slope(scale));
  }
}

}  // namespace jax_attn::warp
