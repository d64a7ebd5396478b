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
      multiply_rows(View{&dot, 1}, out, d_out, {1, 1, problem.value_head_size});
    }
    const int64_t row = problem.row_offset(tile.sequence, head) + query;
    call.statistics[row] = RowStatistics::before_dot(call.buffers, row)
                               .with_dot(dot, call.buffers.gain(tile.sequence.batch));
    CentredRow(problem, call.buffers, tile.sequence, head, query).start_sums(call.statistics[row]);
    if (call.buffers.delta) call.buffers.delta[row] = call.statistics[row].delta;
  }
}

// Turns the scores into P, and dP into the gradient of the logits. `slopes`, if given, gets the
// slopes of a nonlinear score mod. With a score function it gets the scores instead, on
// which its derivatives depend.
void differentiate_softmax(const BackwardCall& call, const ScoreBlock& block, View scores,
                           View d_weights, View slopes = {}) {
  const Problem& problem = call.problem;
  const Sequence& sequence = block.sequence();
  const float scale = problem.scale(sequence.batch);
  const float gain = problem.dropout.gain * call.buffers.gain(sequence.batch);
  const int rows = block.streamed().size(), keys = block.strip().size();

  if (problem.dropout) block.drop(d_weights);
  for (int i = 0; slopes.data && problem.score_function && i < rows; ++i)
    __builtin_memcpy(slopes.at(i, 0), scores.at(i, 0), keys * sizeof(float));
  Hook::apply<ModKind::kNonlinear>(block, scores, scale);
  for (int i = 0; slopes.data && !problem.score_function && i < rows; ++i) {
    const float* const results = scores.at(i, 0);
    for (int key = 0; key < keys; ++key) slopes.at(i, 0)[key] = Hook::slope(problem, results[key]);
  }
  Hook::apply<ModKind::kAdditive>(block, scores, scale);

  const float factor = Hook::factor(problem, scale) * kLog2E;
  for (int i = 0; i < rows; ++i) {
    const int64_t row = problem.row_offset(sequence, block.head()) + block.streamed().begin + i;
    const RowStatistics statistics = call.statistics[row];
    const float reference =
        call.buffers.uses_remainders() ? RowStatistics::far_reference(call.buffers.lse[row]) : 0.0f;
    for (int key = 0; key < keys; key += kLanes) {
      const Floats weight =
          exp2((load(scores.at(i, key)) - reference) * factor - statistics.normaliser);
      store(scores.at(i, key), weight);
      store(d_weights.at(i, key), weight * (load(d_weights.at(i, key)) * gain - statistics.delta));
    }
  }
  block.hide(scores, 0.0f);
  block.hide(d_weights, 0.0f);
}

// Replaces the scores by the function's slopes, which need not be finite where there is no weight.
void take_slopes(const ScoreBlock& block, View weights, View scores) {
  Interpreter values = block.interpreter(block.problem.score_function);
  const int slope = values.program().header.slope;
  for (int row = 0; row < block.streamed().size(); ++row) {
    values.run(block.streamed().begin + row, scores.at(row, 0),
               block.problem.scale(block.sequence().batch));
    for (int key = 0; key < block.strip().size(); ++key)
      *scores.at(row, key) = *weights.at(row, key) == 0.0f ? 0.0f : values.get<float>(slope, key);
  }
}

// Turns that gradient into dS, and adds each row's RowSums to `sums`.
void apply_slopes_and_sum_rows(const ScoreBlock& block, View weights, View d_logits, View slopes,
                               View sums) {
  const int keys = block.strip().size();
  for (int i = 0; i < block.streamed().size(); ++i) {
    Floats total{}, lost{}, mean_slope{};
    for (int key = 0; key < keys; key += kLanes) {
      const auto exists = lane_indices() + key < keys;
      Floats d_score = exists ? load(d_logits.at(i, key)) : Floats{};
      if (slopes.data) {
        const Floats slope = exists ? load(slopes.at(i, key)) : Floats{};
        lost += d_score * (1.0f - slope);
        mean_slope += exists ? load(weights.at(i, key)) * slope : Floats{};
        store(d_logits.at(i, key), d_score *= slope);
      }
      total += d_score;
    }
    *sums.at(i, kDScores) += sum_of_lanes(total);
    if (slopes.data)
      *sums.at(i, kLost) += sum_of_lanes(lost), *sums.at(i, kSlope) += sum_of_lanes(mean_slope);
  }
}

}  // namespace
}  // namespace jax_attn::cpu
