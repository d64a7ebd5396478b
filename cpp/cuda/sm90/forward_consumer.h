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
    for (; shared_.queue.has(item_); ++item_) {
      out_.clear();
      softmax_ = {};
      if (ptx::uniform(plan().keys.steps) > 0) attend();
      store_result(plan(), softmax_);
      shared_.queue.pop(item_);
    }
  }

 private:
  using Scores = Accumulator<Tiles::kKeyTile>;

  JAX_ATTN_DEVICE const ForwardPlan& plan() const { return shared_.queue[item_]; }

  // Each step starts two products, this tile's scores and the previous tile's weights times its
  // values. The softmax then runs while the second is still on the tensor cores.
  JAX_ATTN_DEVICE void attend() {
    {
      Scores scores;
      begin_plan();
      start_scores(scores);
      pass();
      finish_products<0>(scores);
      turn_into_weights(scores);
      weights_.round_from(scores);
    }
    while (true) {
#pragma unroll 1
      while (steps_left_ > 0) {
        Scores scores;
        start_scores(scores);
        if constexpr (Tiles::kRescaleLate) softmax_.rescale(out_);
        start_values();
        pass();
        finish_products<1>(scores);
        turn_into_weights(scores);
        finish_values();
        if constexpr (!Tiles::kRescaleLate) softmax_.rescale(out_);
        weights_.round_from(scores);
      }
      if constexpr (Tiles::kRescaleLate) softmax_.rescale(out_);
      if (!Tiles::kBridge || !shared_.queue.has(item_ + 1) ||
          ptx::uniform(shared_.queue[item_ + 1].keys.steps) == 0)
        break;
      const OnlineSoftmax finished = softmax_;
      softmax_ = {};
      ++item_;
      Scores scores;
      begin_plan();
      start_scores(scores);
      start_values();
      pass();
      finish_products<1>(scores);
      turn_into_weights(scores);
      finish_values();
      weights_.round_from(scores);
      store_result(shared_.queue[item_ - 1], finished);
      shared_.queue.pop(item_ - 1);
      out_.clear();
    }
    start_values();
    finish_values();
  }

  JAX_ATTN_DEVICE void pass() {
    if constexpr (Tiles::kTakeTurns) turns_.pass();
  }

  JAX_ATTN_DEVICE void begin_plan() {
    const ForwardPlan& plan = this->plan();
    const Interval rows = Interval::of_size(plan.first_query + first_row_, kWarpgroupRows);
    const Interval unmasked =
        plan.scale.sign == 1.0f
            ? plan.visibility.seen_by_all(rows.intersect(plan.visibility.live_rows()))
            : Interval{};
    unmasked_ = {ptx::uniform(unmasked.begin), ptx::uniform(unmasked.end)};
    steps_left_ = ptx::uniform(plan.keys.steps);
    first_key_ = ptx::uniform(plan.keys.end);
    factor_ = plan.scale.magnitude;
    shared_.query_pipeline.wait(query_item_);
    if constexpr (Tiles::kQueryInRegisters) {
      query_.load(query_tile(), first_row_);
      shared_.query_pipeline.release(query_item_++);
    }
    shared_.key_pipeline.wait(key_item_);
  }

  JAX_ATTN_DEVICE auto& query_tile() const {
    return shared_.query[shared_.query_pipeline.stage(query_item_)];
  }

  JAX_ATTN_DEVICE void start_scores(Scores& scores) {
    const auto keys = shared_.key[shared_.key_pipeline.stage(key_item_)].rows();
#ifdef X_EARLYWAIT
    shared_.key_pipeline.wait(key_item_);
#endif
    if constexpr (Tiles::kTakeTurns) turns_.take();
    if constexpr (Tiles::kQueryInRegisters) {
      start_product<Into::kOverwrite, Tiles::kHeadSize>(scores, query_, keys);
    } else {
      start_product<Into::kOverwrite, Tiles::kHeadSize>(scores, query_tile().rows(first_row_),
                                                        keys);
    }
    first_key_ -= Tiles::kKeyTile;
    --steps_left_;
  }

  JAX_ATTN_DEVICE void turn_into_weights(Scores& scores) {
    shared_.key_pipeline.release(key_item_++);
    if (!Tiles::kQueryInRegisters && steps_left_ == 0) {
      shared_.query_pipeline.release(query_item_++);
    }
    if (!unmasked_.contains(Interval::of_size(first_key_, Tiles::kKeyTile))) {
      const ForwardPlan& plan = this->plan();
      if (ptx::any_lane(plan.scale.sign != 1.0f)) scores.scale(plan.scale.sign);
      mask(scores, plan.visibility, plan.first_query + first_row_, first_key_, -kInfinity);
    }
    softmax_.absorb(scores, factor_);
    scores.pin();
#ifndef X_EARLYWAIT
    if (steps_left_ > 0) shared_.key_pipeline.wait(key_item_);
#endif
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

  JAX_ATTN_DEVICE void store_result(const ForwardPlan& plan, const OnlineSoftmax& softmax) {
    const Problem& problem = params_.problem;
    const int first_query = plan.first_query + first_row_;
    float lse[kThreadRows];
    softmax.finish(out_, lse);

    // Rows past the query length were computed from whatever the padding holds.
    const int live_rows = plan.visibility.rows - first_query;
    if (ptx::any_lane(live_rows < kWarpgroupRows)) {
      out_.for_each([&](float& value, int row, int) {
        if (tile_row(row) >= live_rows) value = 0.0f;
      });
    }
    store(GlobalRows<Element>{static_cast<Element*>(params_.out), problem.out_layout(), plan.batch,
                              plan.head, first_query},
          out_);
    const int row = lane_in_quad();
    if (row < kThreadRows && first_query + tile_row(row) >= 0) {
      ptx::store_global(
          params_.lse + problem.lse_offset(plan.batch, plan.head, first_query + tile_row(row)),
          tile_row(row) >= live_rows ? -kInfinity : row == 0 ? lse[0] : lse[1]);
    }
  }

  const ForwardParams& params_;
  Storage& shared_;
  const int first_row_;
  const Turns<ForwardRoles<Tiles>::kConsumers> turns_;

  uint32_t item_ = 0;
  uint32_t query_item_ = 0;
  uint32_t key_item_ = 0;
  uint32_t value_item_ = 0;

  Interval unmasked_;
  int steps_left_;
  int first_key_;
  float factor_;

  RegisterOperand<Element, Tiles::kHeadSize> query_;
  RegisterOperand<Element, Tiles::kKeyTile> weights_;
  Accumulator<Tiles::kHeadSize> out_;
  OnlineSoftmax softmax_;
};

}  // namespace jax_attn::sm90
