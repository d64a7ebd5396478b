// The softmax in the backward pass, for scores that have either side for rows.
//
//   P  = exp(logit - lse)
//   dS = P * (dP * kept * gain - delta) * (1 - tanh^2)
#pragma once

#include <cstdint>

#include "core/buffers.h"
#include "cuda/passes/row_statistics.h"
#include "cuda/warp/logits.h"

namespace jax_attn::warp {

// A statistic of each query, where queries are rows: it stays in two registers.
struct PerRow {
  float values[kThreadRows];

  template <class Scores>
  JAX_ATTN_DEVICE static PerRow load(const float* array, const ScoreTile<Scores, Side::kQueries>& tile) {
    const float* const own = array + tile.problem.row_offset(tile.sequence, tile.head);
    return {{ptx::load_global(own + tile.live_row(0)), ptx::load_global(own + tile.live_row(1))}};
  }

  // Calls `visit(element, statistic)`.
  template <class Scores, class Visit>
  JAX_ATTN_DEVICE void apply(Scores& scores, Visit visit) const {
    scores.for_each([&](float& value, int row, int) { visit(value, values[row]); });
  }
};

// Where queries are columns: it lies in shared memory, from the tile's first column.
struct PerColumn {
  const float* values;

  template <class Scores>
  JAX_ATTN_DEVICE void load(float (&own)[Scores::kThreadColumns]) const {
    const float* const first = values + Scores::first_column();
#pragma unroll
    for (int column = 0; column < Scores::kThreadColumns; column += lesser(int{Scores::kRun}, 4)) {
      const float* const run = first + Scores::column_offset(column);
      if constexpr (Scores::kRun == 2) {
        const float2 two = ptx::load_shared(reinterpret_cast<const float2*>(run));
        own[column] = two.x, own[column + 1] = two.y;
      } else {
        const float4 four = ptx::load_shared(reinterpret_cast<const float4*>(run));
        own[column] = four.x, own[column + 1] = four.y;
        own[column + 2] = four.z, own[column + 3] = four.w;
      }
    }
  }

  template <class Scores, class Visit>
  JAX_ATTN_DEVICE void apply(Scores& scores, Visit visit) const {
    float own[Scores::kThreadColumns];
    load<Scores>(own);
    scores.for_each([&](float& value, int, int column) { visit(value, own[column]); });
  }
};

template <class PerQuery>
struct QueryStatistics {
  PerQuery normaliser;
  PerQuery delta;

  template <class Tile>
  JAX_ATTN_DEVICE static QueryStatistics load(const cuda::StatisticsArrays& arrays, const Tile& tile) {
    return {PerQuery::load(arrays.normaliser, tile), PerQuery::load(arrays.delta, tile)};
  }
};

// With a bias, the normaliser is only the log-sum-exp's remainder, and the rest goes first.
template <class Scores, Side kSide>
JAX_ATTN_DEVICE void subtract_log_sum(Scores& logits, const ScoreTile<Scores, kSide>& tile,
                                      const float* lse) {
  if constexpr (kSide == Side::kQueries) {
    PerRow::load(lse, tile).apply(
        logits, [](float& logit, float own) { logit -= RowStatistics::bias_reference(own); });
  } else {
    tile.for_each_column(lse + tile.problem.row_offset(tile.sequence, tile.head), [&](float own, int column) {
      logits.at(0, column) -= RowStatistics::bias_reference(own);
      logits.at(1, column) -= RowStatistics::bias_reference(own);
    });
  }
}

// Turns the scores into P, less what dropout removed and without its gain, and dP into dS. The
// factors of dS go into dP as they arise, so that no third tile is ever held.
template <bool kGeneral, GradientOf kOf = GradientOf::kScaledScores, class Scores, Side kSide, class PerQuery>
JAX_ATTN_DEVICE void differentiate_softmax(Scores& scores, Scores& d_weights,
                                           const ScoreTile<Scores, kSide>& tile,
                                           const Pattern& pattern,
                                           const QueryStatistics<PerQuery>& statistics,
                                           const float* lse, float scale) {
  const Problem& problem = tile.problem;
  const bool drops = kGeneral && problem.dropout, caps = kGeneral && problem.soft_cap != 0.0f;
  const float slope = problem.soft_cap_slope(scale);
  const float gain = kGeneral ? problem.dropout.gain : 1.0f;
  if (caps) apply_soft_cap(scores, slope);
  if (drops) keep_only(d_weights, pattern.kept, 0.0f);
  statistics.delta.apply(d_weights, [=](float& value, float delta) { value = ptx::fma(value, gain, -delta); });
  if (caps && kOf == GradientOf::kScaledScores) {
    d_weights.for_each([&](float& value, int row, int column) {
      const float tanh = scores.at(row, column) * slope;
      value *= ptx::fma(-tanh, tanh, 1.0f);
    });
  }
  if (kGeneral && problem.bias) {
    add_bias(scores, tile, scale);
    subtract_log_sum(scores, tile, lse);
  }

  const float factor = remaining_scale<kGeneral>(problem, scale) * kLog2E;
  statistics.normaliser.apply(scores, [=](float& value, float normaliser) {
    value = ptx::exp2(ptx::fma(value, factor, -normaliser));
  });
  if (pattern.hides) keep_only(scores, pattern.visible, 0.0f);
  d_weights.for_each([&](float& value, int row, int column) { value *= scores.at(row, column); });
  if (drops) keep_only(scores, pattern.kept, 0.0f);
}

}  // namespace jax_attn::warp
