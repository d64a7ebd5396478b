// The softmax in the backward pass. A key is a vector lane, and a query a row.
#pragma once

#include "core/slots.h"
#include "cpu/kernels.h"
#include "cpu/score_block.h"

namespace jax_attn::cpu {
namespace {

template <class Element>
void gather_statistics(const BackwardCall& call, const HeldTile& tile, int head) {
  const Problem& problem = call.problem;
  const SequenceHeads<Element> heads{problem, tile.sequence, head};
  const Matrix out(1, problem.value_head_size), d_out(1, problem.value_head_size);
  const Interval queries = tile.rows.intersect({0, tile.sequence.queries.size()});
  for (int query = queries.begin; query < queries.end; ++query) {
    float dot = 0.0f;
    if (query < tile.sequence.visibility.rows) {
      heads.like_out(call.buffers.out).read(Interval::of_size(query, 1), out);
      heads.like_out(call.buffers.d_out).read(Interval::of_size(query, 1), d_out);
      Floats sums{};
      for (int i = 0; i < problem.value_head_size; i += kLanes) {
        sums += load(out.at(0, i)) * load(d_out.at(0, i));
      }
      for (int lane = 0; lane < kLanes; ++lane) dot += sums[lane];
    }
    const int64_t row = problem.row_offset(tile.sequence, head) + query;
    call.statistics[row] = RowStatistics::before_dot(call.buffers, row).with_dot(dot);
    if (call.buffers.delta) call.buffers.delta[row] = call.statistics[row].delta;
  }
}

// Turns the scores into P, less what dropout removed and without its gain, and dP into dS.
// `first_row` is the row of the log-sum-exp that belongs to the sequence's first query.
void differentiate_softmax(const BackwardCall& call, const ScoreBlock& block, int64_t first_row,
                           float scale, GradientOf of, View scores, View d_weights) {
  const Problem& problem = call.problem;
  const float slope = problem.soft_cap_slope(scale), gain = problem.dropout.gain;
  const auto for_each_pair = [&](auto visit) {
    for (int i = 0; i < block.streamed().size(); ++i) {
      const int64_t row = first_row + block.streamed().begin + i;
      const RowStatistics statistics = call.statistics[row];
      const float reference =
          problem.bias ? RowStatistics::bias_reference(call.buffers.lse[row]) : 0.0f;
      for (int key = 0; key < block.strip().size(); key += kLanes) {
        visit(scores.at(i, key), d_weights.at(i, key), statistics, reference);
      }
    }
  };

  if (problem.dropout) block.drop(d_weights);
  if (problem.soft_cap != 0.0f) block.cap(scores, slope);
  const float tanh_slope = of == GradientOf::kScaledScores ? slope : 0.0f;
  for_each_pair([=](float* score, float* d_weight, RowStatistics statistics, float) {
    const Floats tanh = load(score) * tanh_slope;
    store(d_weight, (load(d_weight) * gain - statistics.delta) * (1.0f - tanh * tanh));
  });

  if (problem.bias) block.add_bias(scores, scale);
  const float factor = (problem.bias ? 1.0f : scale) * kLog2E;
  for_each_pair([=](float* score, float* d_weight, RowStatistics statistics, float reference) {
    const Floats weight = exp2((load(score) - reference) * factor - statistics.normaliser);
    store(score, weight);
    store(d_weight, weight * load(d_weight));
  });
  block.hide(scores, 0.0f);
  block.hide(d_weights, 0.0f);
  if (problem.dropout) block.drop(scores);
}

}  // namespace
}  // namespace jax_attn::cpu
