// A warpgroup of a forward block: 64 queries against a stream of key tiles.
#pragma once

#include <cstdint>

#include "cuda/sm90/forward_block.h"
#include "cuda/sm90/global_rows.h"
#include "cuda/sm90/matmul.h"
#include "cuda/sm90/online_softmax.h"
#include "cuda/sm90/turns.h"

namespace jax_attn::sm90 {

template <class Element, class Tiles>
class ForwardConsumer {
 public:
  using Storage = ForwardStorage<Element, Tiles>;

  JAX_ATTN_DEVICE ForwardConsumer(const ForwardParams& params, Storage& shared, int consumer)
      : params_(params), shared_(shared), first_row_(consumer * kWarpgroupRows), turns_(consumer) {}

  JAX_ATTN_DEVICE void run() {
    for (uint32_t item = 0; shared_.queue.has(item); ++item) {
      const ForwardPlan& plan = shared_.queue[item];
      Softmax softmax(plan.scale.magnitude);
      out_.clear();
      if (ptx::uniform(plan.keys.steps) > 0) attend(plan, softmax);
      store_result(plan, softmax);
      shared_.queue.pop(item);
    }
  }

 private:
  using Softmax = OnlineSoftmax<Element, Tiles::kKeyTile>;
  using Scores = typename Softmax::Scores;

  // In its turn a warpgroup starts two products: this tile's scores, and the previous tile's
  // weights times its values. Its softmax then runs beside the products of the others.
  JAX_ATTN_DEVICE void attend(const ForwardPlan& plan, Softmax& softmax) {
    const TileWalk keys{ptx::uniform(plan.keys.end), ptx::uniform(plan.keys.steps)};
    const Interval unmasked = unmasked_keys(plan);
    const auto after_scores = [&](Scores& scores, int step) {
      shared_.key_pipeline.release(key_item_++);
      if (!Tiles::kQueryInRegisters && step == keys.steps - 1) release_queries();
      const Interval span = keys.span(step, Tiles::kKeyTile);
      if (!unmasked.contains(span)) apply_sign_and_mask(scores, plan, span.begin);
    };

    acquire_queries();
    Scores first_scores;
    shared_.key_pipeline.wait(key_item_);
    turns_.take();
    start_scores(first_scores);
    turns_.pass();
    finish_products<0>(first_scores);
    after_scores(first_scores, 0);
    softmax.absorb_first(first_scores, weights_);

#pragma unroll 1
    for (int step = 1; step < keys.steps; ++step) {
      Scores scores;
      shared_.key_pipeline.wait(key_item_);
      turns_.take();
      start_scores(scores);
      start_values();
      turns_.pass();
      finish_products<1>(scores);
      after_scores(scores, step);
      finish_values();
      softmax.absorb(scores, weights_, out_);
    }
    start_values();
    finish_values();
  }

  // Rows past the query length are zeroed in the end, so they need no mask. A scale that is not
  // positive is rare, and is served by sending every tile down the masked path.
  JAX_ATTN_DEVICE Interval unmasked_keys(const ForwardPlan& plan) const {
    const Interval rows = Interval::of_size(plan.first_query + first_row_, kWarpgroupRows);
    const Interval keys = plan.visibility.seen_by_all(rows.intersect(plan.visibility.live_rows()));
    if (ptx::any_lane(plan.scale.sign != 1.0f)) return {};
    return {ptx::uniform(keys.begin), ptx::uniform(keys.end)};
  }

  JAX_ATTN_DEVICE void apply_sign_and_mask(Scores& scores, const ForwardPlan& plan,
                                           int first_key) const {
    if (ptx::any_lane(plan.scale.sign != 1.0f)) scores.scale(plan.scale.sign);
    mask(scores, plan.visibility, plan.first_query + first_row_, first_key, -kInfinity);
  }

  JAX_ATTN_DEVICE const auto& query_tile() const {
    return shared_.query[shared_.query_pipeline.stage(query_item_)];
  }

  JAX_ATTN_DEVICE void acquire_queries() {
    shared_.query_pipeline.wait(query_item_);
    if constexpr (Tiles::kQueryInRegisters) {
      query_.load(query_tile(), first_row_);
      release_queries();
    }
  }

  JAX_ATTN_DEVICE void release_queries() { shared_.query_pipeline.release(query_item_++); }

  JAX_ATTN_DEVICE void start_scores(Scores& scores) {
    const auto keys = shared_.key[shared_.key_pipeline.stage(key_item_)].rows();
    if constexpr (Tiles::kQueryInRegisters) {
      start_product<Into::kOverwrite, Tiles::kHeadSize>(scores, query_, keys);
    } else {
      start_product<Into::kOverwrite, Tiles::kHeadSize>(scores, query_tile().rows(first_row_),
                                                        keys);
    }
  }

  JAX_ATTN_DEVICE void start_values() {
    const auto values = shared_.value[shared_.value_pipeline.stage(value_item_)].columns();
    shared_.value_pipeline.wait(value_item_);
    start_product<Into::kAccumulate, Tiles::kKeyTile>(out_, weights_, values);
  }

  JAX_ATTN_DEVICE void finish_values() {
    finish_products<0>(out_);
    shared_.value_pipeline.release(value_item_++);
  }

  JAX_ATTN_DEVICE void store_result(const ForwardPlan& plan, const Softmax& softmax) {
    const Problem& problem = params_.problem;
    const int first_query = plan.first_query + first_row_;
    float lse[kThreadRows];
    softmax.finish(out_, lse);

    // Rows past the query length were computed from whatever the padding holds.
    const int live_rows = plan.visibility.rows - first_query;
    if (ptx::any_lane(live_rows < kWarpgroupRows)) {
      out_.for_each([&](float& value, int row, int) {
        if (tile_row(row) >= live_rows) value = 0.0f, lse[row] = -kInfinity;
      });
    }
    store(GlobalRows<Element>{static_cast<Element*>(params_.out), problem.out_layout(), plan.batch,
                              plan.head, first_query},
          out_);

    const int row = lane_in_quad();
    const int query = first_query + tile_row(row);
    if (row < kThreadRows && query >= 0) {
      ptx::store_global(params_.lse + problem.lse_offset(plan.batch, plan.head, query),
                        row == 0 ? lse[0] : lse[1]);
    }
  }

  const ForwardParams& params_;
  Storage& shared_;
  const int first_row_;
  const Turns<ForwardRoles<Tiles>::kConsumers> turns_;

  uint32_t query_item_ = 0;
  uint32_t key_item_ = 0;
  uint32_t value_item_ = 0;

  RegisterOperand<Element, Tiles::kHeadSize> query_;  // unused unless kQueryInRegisters
  typename Softmax::Weights weights_;
  Accumulator<Tiles::kHeadSize> out_;
};

}  // namespace jax_attn::sm90
