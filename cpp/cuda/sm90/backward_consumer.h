// A warpgroup of a backward block: a tile of keys against a stream of query tiles.
//
//   P  = exp(K Q' * scale - lse)      dV += P dO
//   dS = P * (V dO' - delta)          dK += dS Q        dQ' += K' dS
//
// Scores have keys for rows, so P and dS feed dV and dK from the registers that they are born in.
#pragma once

#include <cstdint>

#include "cuda/sm90/backward_block.h"
#include "cuda/sm90/global_rows.h"
#include "cuda/sm90/matmul.h"

namespace jax_attn::sm90 {

template <class Element, class Tiles>
class BackwardConsumer {
 public:
  using Storage = BackwardStorage<Element, Tiles>;

  JAX_ATTN_DEVICE BackwardConsumer(const BackwardParams<Tiles>& params, Storage& shared,
                                   int consumer)
      : params_(params),
        shared_(shared),
        consumer_(consumer),
        warp_(warp_index() - kWarpgroupWarps) {}

  JAX_ATTN_DEVICE void run() {
    for (uint32_t item = 0; shared_.queue.has(item); ++item) {
      const BackwardPlan& plan = shared_.queue[item];
      d_key_.clear();
      d_value_.clear();
      if (ptx::uniform(plan.query_tiles.size()) > 0) sweep_queries(plan);
      store_gradients(plan);
      shared_.queue.pop(item);
    }
    // The shared memory must outlive the last reduction's read.
    if (ptx::elect_one()) ptx::bulk_wait_until_read<0>();
  }

 private:
  using Shape = BackwardShape<Tiles>;
  using Scores = Accumulator<Shape::kScoreColumns>;
  using RoundedScores = RegisterOperand<Element, Shape::kScoreColumns>;
  using QueryGradient = typename Shape::QueryGradientPart[Shape::kParts];
  using WarpRun = typename QueryGradientTile<Tiles>::WarpRun;

  JAX_ATTN_DEVICE void sweep_queries(const BackwardPlan& plan) {
    const Interval keys = Interval::of_size(own_first_key(plan), kWarpgroupRows);
    const Interval seen = plan.visibility.seen_by_all(keys);
    const Interval unmasked{ptx::uniform(seen.begin), ptx::uniform(seen.end)};
    const int steps = ptx::uniform(plan.query_tiles.size());
    const int first_tile = Tiles::kDescending ? plan.query_tiles.end - 1 : plan.query_tiles.begin;
    constexpr int kDirection = Tiles::kDescending ? -1 : 1;
    const int start = ptx::uniform(Tiling{plan.visibility.columns, Tiles::kQueryTile}.start(first_tile) +
                      Shape::first_score_column(consumer_));
    factor_ = plan.scale * kLog2E;

    shared_.key_pipeline.wait(key_item_);
#pragma unroll 1
    for (int head = 0; head < params_.heads_per_item; ++head) {
      const int64_t tile_index = params_.scratch.tile_index(params_.problem, plan.batch,
                                                            plan.first_head + head, first_tile);
      QueryGradientTile<Tiles>* const sums = params_.scratch.query_gradient + tile_index;
#pragma unroll 1
      for (int index = 0; index < steps; ++index) {
        const int first_query = start + kDirection * index * Tiles::kQueryTile;
        step(plan, first_query,
             !unmasked.contains(Interval::of_size(first_query, Shape::kScoreColumns)),
             sums[kDirection * index].runs[warp_]);
        ++query_item_;
      }
    }
    shared_.key_pipeline.release(key_item_++);
  }

  JAX_ATTN_DEVICE void step(const BackwardPlan& plan, int first_query, bool needs_mask,
                            WarpRun& query_gradient_sum) {
    Scores weights, d_scores;
    shared_.query_pipeline.wait(query_item_);
    start_scores(weights, shared_.key[key_stage()], shared_.query[query_stage()]);
    start_scores(d_scores, shared_.value[key_stage()], shared_.d_out[query_stage()]);

    finish_products<1>(weights);
    exponentiate(weights);
    if (needs_mask) mask(weights, plan.visibility, own_first_key(plan), first_query, 0.0f);

    RoundedScores rounded_weights, rounded_d_scores;
    QueryGradient d_query;
    if constexpr (Tiles::kOrder == 2) {
      rounded_weights.round_from(weights);
      start_product<Into::kAccumulate, Tiles::kQueryTile>(d_value_, rounded_weights,
                                                          shared_.d_out[query_stage()].columns());
      finish_products<1>(d_scores);
    } else {
      weights.pin();
      finish_products<0>(d_scores);
    }
    differentiate_softmax(d_scores, weights);
    if constexpr (Tiles::kOrder != 2) rounded_weights.round_from(weights);
    rounded_d_scores.round_from(d_scores);

    if constexpr (Shape::kSharedKeys) {
      write_for_exchange(rounded_weights, shared_.weights);
      write_for_exchange(rounded_d_scores, shared_.d_scores);
      announce_exchange();
      await_exchange();
      start_query_gradient(d_query);
      const int channel = Shape::first_channel(consumer_);
      start_product<Into::kAccumulate, Tiles::kQueryTile>(
          d_value_, shared_.weights[exchange_buffer()].columns(),
          shared_.d_out[query_stage()].columns(channel));
      start_product<Into::kAccumulate, Tiles::kQueryTile>(
          d_key_, shared_.d_scores[exchange_buffer()].columns(),
          shared_.query[query_stage()].columns(channel));
      finish_products<2>(d_query[0], d_query[1]);
      add_query_gradient(d_query, query_gradient_sum);
      finish_products<0>(d_value_, d_key_);
      shared_.query_pipeline.release(query_item_);
    } else {
      if constexpr (Tiles::kOrder != 2) {
        start_product<Into::kAccumulate, Tiles::kQueryTile>(d_value_, rounded_weights,
                                                            shared_.d_out[query_stage()].columns());
      }
      write_for_exchange(rounded_d_scores, shared_.d_scores);
      announce_exchange();
      if constexpr (Tiles::kOrder == 1) {
        await_exchange();
        start_query_gradient(d_query);
      }
      start_product<Into::kAccumulate, Tiles::kQueryTile>(d_key_, rounded_d_scores,
                                                          shared_.query[query_stage()].columns());
      if constexpr (Tiles::kOrder == 1) {
        finish_products<1>(d_value_, d_query[0]);
        add_query_gradient(d_query, query_gradient_sum);
        finish_products<0>(d_key_);
        shared_.query_pipeline.release(query_item_);
      } else {
        await_exchange();
        start_query_gradient(d_query);
        finish_products<1>(d_value_, d_key_);
        shared_.query_pipeline.release(query_item_);
        finish_products<0>(d_query[0]);
        add_query_gradient(d_query, query_gradient_sum);
      }
    }
  }

  JAX_ATTN_DEVICE void start_scores(Scores& scores, const typename Storage::KeyTile& keys,
                                    const typename Storage::QueryTile& queries) const {
    start_product<Into::kOverwrite, Tiles::kHeadSize>(
        scores, keys.rows(Shape::first_key(consumer_)),
        queries.rows(Shape::first_score_column(consumer_)));
  }

  // Calls `visit(row, column, statistic)` for each of this thread's scores.
  template <class Visit>
  JAX_ATTN_DEVICE void for_each_with(const float* statistics, Visit visit) const {
    const float* const own = statistics + Shape::first_score_column(consumer_) + tile_column(0);
#pragma unroll
    for (int column = 0; column < Scores::kThreadColumns; column += 2) {
      const float2 pair =
          ptx::load_shared(reinterpret_cast<const float2*>(own + column * kQuadLanes));
#pragma unroll
      for (int row = 0; row < kThreadRows; ++row) {
        visit(row, column, pair.x);
        visit(row, column + 1, pair.y);
      }
    }
  }

  JAX_ATTN_DEVICE void exponentiate(Scores& scores) const {
    for_each_with(shared_.statistics[query_stage()].log2_normaliser,
                  [&](int row, int column, float normaliser) {
                    float& score = scores.at(row, column);
                    score = ptx::exp2(ptx::fma(score, factor_, -normaliser));
                  });
  }

  JAX_ATTN_DEVICE void differentiate_softmax(Scores& gradient, const Scores& weights) const {
    for_each_with(shared_.statistics[query_stage()].delta, [&](int row, int column, float delta) {
      float& value = gradient.at(row, column);
      value = weights.at(row, column) * (value - delta);
    });
  }

  template <class Buffers>
  JAX_ATTN_DEVICE void write_for_exchange(const RoundedScores& scores, Buffers& buffers) const {
    scores.store_transposed(buffers[exchange_buffer()], Shape::first_score_column(consumer_),
                            Shape::first_key(consumer_));
  }

  JAX_ATTN_DEVICE void announce_exchange() {
    ptx::fence_async_proxy();
    arrive_as_warp(shared_.exchanged[exchange_buffer()]);
  }

  JAX_ATTN_DEVICE void await_exchange() {
    ptx::mbarrier_wait(shared_.exchanged[exchange_buffer()],
                       query_item_ / Storage::kExchangeBuffers % 2);
  }

  JAX_ATTN_DEVICE void start_query_gradient(QueryGradient& d_query) const {
#pragma unroll
    for (int part = 0; part < Shape::kParts; ++part) {
      start_product<Into::kOverwrite, Tiles::kKeyTile>(
          d_query[part],
          shared_.key[key_stage()].columns(Shape::part_first_channel(consumer_, part)),
          shared_.d_scores[exchange_buffer()].rows(Shape::part_first_query(consumer_)));
    }
  }

  // Each warp stages and sends its own run, so no warp waits for another.
  JAX_ATTN_DEVICE void add_query_gradient(const QueryGradient& d_query, WarpRun& sum) {
    if constexpr (Tiles::kStageQueryGradient) {
      WarpRun& staged = shared_.query_gradient.runs[warp_];
      if (ptx::elect_one()) ptx::bulk_wait_until_read<0>();
      ptx::sync_warp();
      for_each_vector(d_query, staged, [](float4* at, float4 x) { ptx::store_shared(at, x); });
      ptx::fence_async_proxy();
      ptx::sync_warp();
      if (ptx::elect_one()) {
        ptx::bulk_reduce_add(reinterpret_cast<float*>(&sum), ptx::shared_address(&staged),
                             sizeof(WarpRun));
        ptx::bulk_commit();
      }
    } else {
      for_each_vector(d_query, sum, [](float4* at, float4 x) { ptx::reduce_add(at, x); });
    }
  }

  template <class Visit>
  JAX_ATTN_DEVICE static void for_each_vector(const QueryGradient& d_query, WarpRun& run,
                                              Visit visit) {
#pragma unroll
    for (int part = 0; part < Shape::kParts; ++part) {
#pragma unroll
      for (int vector = 0; vector < QueryGradientTile<Tiles>::kVectors; ++vector) {
        const float* const values = d_query[part].values + 4 * vector;
        visit(&run.vectors[part][vector][lane_index()],
              float4{values[0], values[1], values[2], values[3]});
      }
    }
  }

  JAX_ATTN_DEVICE void store_gradients(const BackwardPlan& plan) {
    const auto rows_of = [&]<class T>(T* data, Layout layout) {
      return GlobalRows<T>{data, layout, plan.batch, plan.key_head, own_first_key(plan),
                           Shape::first_channel(consumer_)};
    };
    const Problem& problem = params_.problem;
    d_key_.scale(plan.scale);
    if (params_.scratch.key_gradient) {
      add(rows_of(params_.scratch.value_gradient, problem.value_layout()), d_value_);
      add(rows_of(params_.scratch.key_gradient, problem.key_layout()), d_key_);
    } else {
      store(rows_of(static_cast<Element*>(params_.d_value), problem.value_layout()), d_value_);
      store(rows_of(static_cast<Element*>(params_.d_key), problem.key_layout()), d_key_);
    }
  }

  JAX_ATTN_DEVICE int own_first_key(const BackwardPlan& plan) const {
    return plan.first_key + Shape::first_key(consumer_);
  }
  JAX_ATTN_DEVICE int key_stage() const { return shared_.key_pipeline.stage(key_item_); }
  JAX_ATTN_DEVICE int query_stage() const { return shared_.query_pipeline.stage(query_item_); }
  JAX_ATTN_DEVICE int exchange_buffer() const { return query_item_ % Storage::kExchangeBuffers; }

  const BackwardParams<Tiles>& params_;
  Storage& shared_;
  const int consumer_;
  const int warp_;  // among the consumers
  uint32_t key_item_ = 0;
  uint32_t query_item_ = 0;
  float factor_;
  Accumulator<Shape::kChannels> d_key_;
  Accumulator<Shape::kChannels> d_value_;
};

}  // namespace jax_attn::sm90
