// What a backward warpgroup does with one tile of keys and one of queries.
//
//   P  = exp(K Q' * scale - lse)      dV += P dO
//   dS = P * (V dO' - delta)          dK += dS Q        dQ' += K' dS
//
// Scores have keys for rows, so P and dS can feed dV and dK from the registers they are born in.
// Steps are numbered through the block's life, and a step's number selects its buffers.
#pragma once

#include <cstdint>

#include "cuda/sm90/backward_block.h"
#include "cuda/sm90/global_rows.h"
#include "cuda/sm90/matmul.h"

namespace jax_attn::sm90 {

template <class Element, class Tiles>
class BackwardOperations {
 public:
  using Storage = BackwardStorage<Element, Tiles>;
  using Shape = BackwardShape<Tiles>;
  using Scores = Accumulator<Shape::kScoreColumns>;
  using RoundedScores = RegisterOperand<Element, Shape::kScoreColumns>;
  using QueryGradient = typename Shape::QueryGradientPart[Shape::kParts];
  using WarpRun = typename QueryGradientTile<Tiles>::WarpRun;

  JAX_ATTN_DEVICE BackwardOperations(Storage& shared, const BackwardPlan& plan, int consumer,
                                     int key_stage)
      : shared_(shared),
        plan_(plan),
        consumer_(consumer),
        key_stage_(key_stage),
        factor_(plan.scale * kLog2E) {
    const Interval seen =
        plan.visibility.seen_by_all(Interval::of_size(first_key(), kWarpgroupRows));
    unmasked_ = {ptx::uniform(seen.begin), ptx::uniform(seen.end)};
    d_key_.clear();
    d_value_.clear();
  }

  // Two products: the scores, and the gradient of the weights.
  JAX_ATTN_DEVICE void start_scores(uint32_t step, Scores& scores, Scores& d_weights) const {
    const int key = Shape::first_key(consumer_);
    const int query = Shape::first_score_column(consumer_);
    shared_.query_pipeline.wait(step);
    start_product<Into::kOverwrite, Tiles::kHeadSize>(scores, shared_.key[key_stage_].rows(key),
                                                      shared_.query[stage(step)].rows(query));
    start_product<Into::kOverwrite, Tiles::kHeadSize>(
        d_weights, shared_.value[key_stage_].rows(key), shared_.d_out[stage(step)].rows(query));
  }

  // Finishes both products, and derives P and dS from them.
  JAX_ATTN_DEVICE void differentiate_softmax(uint32_t step, int first_query, Scores& scores,
                                             Scores& d_weights, RoundedScores& weights,
                                             RoundedScores& d_scores) const {
    const RowStatistics<Tiles::kQueryTile>& statistics = shared_.statistics[stage(step)];
    float per_query[Scores::kThreadColumns];

    finish_beside<1>(scores, per_query, statistics.log2_normaliser);
    scores.for_each([&](float& value, int, int column) {
      value = ptx::exp2(ptx::fma(value, factor_, -per_query[column]));
    });
    const Interval queries =
        Interval::of_size(first_query + Shape::first_score_column(consumer_), Shape::kScoreColumns);
    if (!unmasked_.contains(queries)) {
      mask(scores, plan_.visibility, first_key(), queries.begin, 0.0f);
    }
    scores.pin();

    finish_beside<0>(d_weights, per_query, statistics.delta);
    d_weights.for_each([&](float& value, int row, int column) {
      value = scores.at(row, column) * (value - per_query[column]);
    });
    weights.round_from(scores);
    d_scores.round_from(d_weights);
  }

  // Writes this warpgroup's part of a tile that both multiply with.
  JAX_ATTN_DEVICE void share(const RoundedScores& part, typename Storage::ScoreTile& tile) const {
    part.store_transposed(tile, Shape::first_score_column(consumer_), Shape::first_key(consumer_));
  }

  // Two products, with P and dS in registers or in shared memory.
  template <class Operand>
  JAX_ATTN_DEVICE void start_key_gradients(uint32_t step, Operand&& weights, Operand&& d_scores) {
    const int channel = Shape::first_channel(consumer_);
    start_product<Into::kAccumulate, Tiles::kQueryTile>(
        d_value_, weights, shared_.d_out[stage(step)].columns(channel));
    start_product<Into::kAccumulate, Tiles::kQueryTile>(
        d_key_, d_scores, shared_.query[stage(step)].columns(channel));
  }

  JAX_ATTN_DEVICE void finish_key_gradients(uint32_t step) {
    finish_products<0>(d_value_, d_key_);
    shared_.query_pipeline.release(step);
  }

  JAX_ATTN_DEVICE void start_query_gradient(uint32_t step, QueryGradient& d_query) const {
#pragma unroll
    for (int part = 0; part < Shape::kParts; ++part) {
      start_product<Into::kOverwrite, Tiles::kKeyTile>(
          d_query[part],
          shared_.key[key_stage_].columns(Shape::part_first_channel(consumer_, part)),
          shared_.d_scores[Exchange::buffer(step)].rows(Shape::part_first_query(consumer_)));
    }
  }

  // Adds straight from registers. Staging for a TMA reduction would cost shared-memory bandwidth,
  // which is what this kernel has least of.
  JAX_ATTN_DEVICE static void add_query_gradient(QueryGradient& d_query, WarpRun& sums) {
#pragma unroll
    for (int part = 0; part < Shape::kParts; ++part) {
      d_query[part].pin();
#pragma unroll
      for (int vector = 0; vector < QueryGradientTile<Tiles>::kVectors; ++vector) {
        const float* const values = d_query[part].values + 4 * vector;
        ptx::reduce_add(&sums.vectors[part][vector][lane_index()],
                        float4{values[0], values[1], values[2], values[3]});
      }
    }
  }

  JAX_ATTN_DEVICE void store_key_gradients(const BackwardParams<Tiles>& params) {
    const Problem& problem = params.problem;
    d_key_.scale(plan_.scale);
    if (params.scratch.key_gradient) {
      add(own_rows(params.scratch.value_gradient, problem.value_layout()), d_value_);
      add(own_rows(params.scratch.key_gradient, problem.key_layout()), d_key_);
    } else {
      store(own_rows(static_cast<Element*>(params.d_value), problem.value_layout()), d_value_);
      store(own_rows(static_cast<Element*>(params.d_key), problem.key_layout()), d_key_);
    }
  }

 private:
  JAX_ATTN_DEVICE static int stage(uint32_t step) { return Pipeline<Tiles::kStages>::stage(step); }
  JAX_ATTN_DEVICE int first_key() const { return plan_.first_key + Shape::first_key(consumer_); }

  template <class T>
  JAX_ATTN_DEVICE GlobalRows<T> own_rows(T* data, Layout layout) const {
    return {data,           layout,      plan_.batch,
            plan_.key_head, first_key(), Shape::first_channel(consumer_)};
  }

  // Finishes a product and loads a statistic for each of its columns. Loads queue behind wgmma's
  // own reads of shared memory, so they go first wherever the registers allow.
  template <int kStillRunning>
  JAX_ATTN_DEVICE void finish_beside(Scores& product, float (&per_query)[Scores::kThreadColumns],
                                     const float* statistics) const {
    if constexpr (!Tiles::kPreloadStatistics) finish_products<kStillRunning>(product);
    const float* const own = statistics + Shape::first_score_column(consumer_) + tile_column(0);
#pragma unroll
    for (int column = 0; column < Scores::kThreadColumns; column += 2) {
      const float2 pair =
          ptx::load_shared(reinterpret_cast<const float2*>(own + column * kQuadLanes));
      per_query[column] = pair.x;
      per_query[column + 1] = pair.y;
    }
    if constexpr (Tiles::kPreloadStatistics) finish_products<kStillRunning>(product);
  }

  Storage& shared_;
  const BackwardPlan& plan_;
  const int consumer_;
  const int key_stage_;
  const float factor_;
  Interval unmasked_;  // queries
  Accumulator<Shape::kChannels> d_key_;
  Accumulator<Shape::kChannels> d_value_;
};

}  // namespace jax_attn::sm90
