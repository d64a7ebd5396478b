// The hyperbolic tangent and the online softmax, on whole vectors.
#pragma once

#include "core/score_hook.h"
#include "core/softmax.h"
#include "cpu/matrix.h"

namespace jax_attn::cpu {
namespace {

using Hook = ScoreHook<Interpreted>;

// score -> tanh(score * slope)
void take_tanh(View scores, int rows, int lanes, float slope) {
  constexpr float kLimit = TanhPolynomial::kLimit;
  for_each_vector(scores, rows, lanes, [=](Floats score) {
    const Floats x = score * slope, square = x * x;
    const Floats far = 1.0f - 2.0f / (1.0f + exp2(x * (2.0f * kLog2E)));
    return square > kLimit * kLimit ? far : x * TanhPolynomial::over_argument(square);
  });
}

// Runs the score hook on a tile of `rows` by `lanes`, and multiplies by the factor that is left.
template <class Chain = Hook, class Tile>
void make_logits(const Tile& tile, View scores, int rows, int lanes, float scale) {
  Chain::score(tile, scores, scale);
  const float factor = Chain::factor(tile.problem, scale);
  if (factor != 1.0f) for_each_vector(scores, rows, lanes, [=](Floats x) { return x * factor; });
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

// The same for all queries of an output that has them for its rows, and which it brings along.
JAX_ATTN_INLINE void absorb_into_rows(View logits, Extent extent, float* maxima, float* sums,
                                      View out) {
  for (int lane = 0; lane < extent.rows; lane += kLanes) {
    const Floats corrections =
        absorb_logits(logits.from(0, lane), extent.depth, maxima + lane, sums + lane);
    for (int i = 0; i < lesser(kLanes, extent.rows - lane); ++i) {
      if (corrections[i] == 1.0f) continue;
      for_each_vector(out.from(lane + i), 1, extent.columns,
                      [&](Floats x) { return x * corrections[i]; });
    }
  }
}

}  // namespace
}  // namespace jax_attn::cpu
