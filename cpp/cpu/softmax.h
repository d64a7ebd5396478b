// The soft cap and the online softmax, on whole vectors.
#pragma once

#include "core/score_operands.h"
#include "cpu/matrix.h"

namespace jax_attn::cpu {
namespace {

// score -> tanh(score * slope) / slope, where the slope is scale / cap.
void apply_soft_cap(View scores, int rows, int lanes, float slope) {
  constexpr float kLimit = SoftCap::kPolynomialLimit;
  const float reach = 1.0f / slope;
  for_each_vector(scores, rows, lanes, [=](Floats score) {
    const Floats x = score * slope, square = x * x;
    const Floats far = reach - 2.0f * reach / (1.0f + exp2(x * (2.0f * kLog2E)));
    return square > kLimit * kLimit ? far : score * SoftCap::tanh_over_argument(square);
  });
}

// Turns one vector of queries' logits into weights, and updates their running maxima and sums.
// Returns what brings their earlier output to the new maxima.
JAX_ATTN_INLINE Floats absorb_logits(View logits, int keys, float* maxima, float* sums) {
  const Floats previous = load(maxima);
  Floats largest = previous;
  for (int key = 0; key < keys; ++key) largest = maximum(largest, load(logits.at(key, 0)));

  Floats sum{};
  for_each_vector(logits, keys, kLanes, [&](Floats logit) {
    const Floats weight = exp2((logit - largest) * kLog2E);
    sum += weight;
    return weight;
  });

  const Floats correction = exp2((previous - largest) * kLog2E);
  store(maxima, largest);
  store(sums, load(sums) * correction + sum);
  return correction;
}

}  // namespace
}  // namespace jax_attn::cpu
