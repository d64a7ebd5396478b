// A warpgroup of a backward block: a tile of keys against a stream of query tiles.
#pragma once

#include <cstdint>

#include "cuda/sm90/backward_operations.h"
#include "cuda/sm90/turns.h"

namespace jax_attn::sm90 {

// Walks a plan's query tiles, head after head, in the order in which the producer loads them.
template <class Tiles>
class QueryCursor {
 public:
  JAX_ATTN_DEVICE QueryCursor(const BackwardParams<Tiles>& params, const BackwardPlan& plan)
      : tiles_(ptx::uniform(plan.query_tiles.size())),
        start_(ptx::uniform(
            Tiling{plan.visibility.columns, Tiles::kQueryTile}.start(plan.query_tiles.begin))),
        head_stride_(params.scratch.tiles_per_head),
        steps_left_(tiles_ * params.heads_per_item),
        head_sums_(params.scratch.query_gradient +
                   params.scratch.tile_index(params.problem, plan.batch, plan.first_head,
                                             plan.query_tiles.begin)) {}

  JAX_ATTN_DEVICE bool done() const { return steps_left_ == 0; }
  JAX_ATTN_DEVICE int first_query() const { return start_ + tile_ * Tiles::kQueryTile; }
  JAX_ATTN_DEVICE QueryGradientTile<Tiles>& sums() const { return head_sums_[tile_]; }

  JAX_ATTN_DEVICE void advance() {
    --steps_left_;
    if (++tile_ == tiles_) tile_ = 0, head_sums_ += head_stride_;
  }

 private:
  const int tiles_;
  const int start_;
  const int head_stride_;
  int steps_left_;
  int tile_ = 0;
  QueryGradientTile<Tiles>* head_sums_;
};

template <class Element, class Tiles>
class BackwardConsumer {
 public:
  using Storage = BackwardStorage<Element, Tiles>;

  JAX_ATTN_DEVICE BackwardConsumer(const BackwardParams<Tiles>& params, Storage& shared,
                                   int consumer)
      : params_(params),
        shared_(shared),
        consumer_(consumer),
        warp_(warp_index() - kWarpgroupWarps),
        turns_(consumer) {}

  JAX_ATTN_DEVICE void run() {
    uint32_t key_item = 0;
    for (uint32_t item = 0; shared_.queue.has(item); ++item) {
      const BackwardPlan& plan = shared_.queue[item];
      Operations operations(shared_, plan, consumer_, shared_.key_pipeline.stage(key_item));
      QueryCursor<Tiles> queries(params_, plan);
      if (!queries.done()) {
        shared_.key_pipeline.wait(key_item);
        if constexpr (BackwardShape<Tiles>::kSharedKeys) {
          sweep_together(operations, queries);
        } else {
          sweep_in_turns(operations, queries);
        }
        shared_.key_pipeline.release(key_item++);
      }
      operations.store_key_gradients(params_);
      shared_.queue.pop(item);
    }
  }

 private:
  using Operations = BackwardOperations<Element, Tiles>;
  using Scores = typename Operations::Scores;
  using RoundedScores = typename Operations::RoundedScores;
  using QueryGradient = typename Operations::QueryGradient;
  using WarpRun = typename Operations::WarpRun;

  // Each warpgroup has keys of its own, and only dQ needs the other's dS. So dQ trails by a step,
  // when that half has long been written, and a turn is five products in a row: dQ of the previous
  // step, dV and dK of this one, and both score products of the next.
  JAX_ATTN_DEVICE void sweep_in_turns(Operations& operations, QueryCursor<Tiles>& queries) {
    WarpRun* trailing_sums = &queries.sums().runs[warp_];
    step_in_turn<false>(operations, queries.first_query(), *trailing_sums);
#pragma unroll 1
    for (queries.advance(); !queries.done(); queries.advance()) {
      step_in_turn<true>(operations, queries.first_query(), *trailing_sums);
      trailing_sums = &queries.sums().runs[warp_];
    }
    turns_.pass();

    QueryGradient d_query;
    shared_.exchange.await(step_ - 1);
    operations.start_query_gradient(step_ - 1, d_query);
    finish_products<0>();
    operations.add_query_gradient(d_query, *trailing_sums);
  }

  template <bool kHasPrevious>
  JAX_ATTN_DEVICE void step_in_turn(Operations& operations, int first_query,
                                    WarpRun& previous_sums) {
    Scores scores, d_weights;
    operations.start_scores(step_, scores, d_weights);
    if constexpr (kHasPrevious) turns_.pass();

    RoundedScores weights, d_scores;
    operations.differentiate_softmax(step_, first_query, scores, d_weights, weights, d_scores);
    if constexpr (kHasPrevious) shared_.exchange.await(step_ - 1);
    operations.share(d_scores, shared_.d_scores[Exchange::buffer(step_)]);

    QueryGradient d_query;
    turns_.take();
    if constexpr (kHasPrevious) operations.start_query_gradient(step_ - 1, d_query);
    operations.start_key_gradients(step_, weights, d_scores);
    ptx::fence_async_proxy();
    finish_products<2>();
    shared_.exchange.announce(step_);
    if constexpr (kHasPrevious) operations.add_query_gradient(d_query, previous_sums);
    operations.finish_key_gradients(step_++);
  }

  // Both warpgroups have the same keys, and all three gradients need the other's P or dS.
  JAX_ATTN_DEVICE void sweep_together(Operations& operations, QueryCursor<Tiles>& queries) {
#pragma unroll 1
    for (; !queries.done(); queries.advance()) {
      Scores scores, d_weights;
      RoundedScores weights, d_scores;
      operations.start_scores(step_, scores, d_weights);
      operations.differentiate_softmax(step_, queries.first_query(), scores, d_weights, weights,
                                       d_scores);

      auto& all_weights = shared_.weights[Exchange::buffer(step_)];
      auto& all_d_scores = shared_.d_scores[Exchange::buffer(step_)];
      operations.share(weights, all_weights);
      operations.share(d_scores, all_d_scores);
      ptx::fence_async_proxy();
      shared_.exchange.announce(step_);
      shared_.exchange.await(step_);

      QueryGradient d_query;
      operations.start_query_gradient(step_, d_query);
      operations.start_key_gradients(step_, all_weights.columns(), all_d_scores.columns());
      finish_products<2>();
      operations.add_query_gradient(d_query, queries.sums().runs[warp_]);
      operations.finish_key_gradients(step_++);
    }
  }

  const BackwardParams<Tiles>& params_;
  Storage& shared_;
  const int consumer_;
  const int warp_;  // among the consumers
  const Turns<BackwardRoles::kConsumers> turns_;
  uint32_t step_ = 0;
};

}  // namespace jax_attn::sm90
