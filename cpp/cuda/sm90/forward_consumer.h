// A warpgroup of a forward block: 64 queries against a stream of key tiles.
#pragma once

#include <cstdint>

#include "cuda/sm90/forward_block.h"
#include "cuda/sm90/matmul.h"
#include "cuda/sm90/turns.h"
#include "cuda/warp/forward_result.h"
#include "cuda/warp/logits.h"
#include "cuda/warp/online_softmax.h"

namespace jax_attn::sm90 {

template <class Element, class Tiles>
class ForwardConsumer {
 public:
  using Storage = ForwardStorage<Element, Tiles>;

  JAX_ATTN_DEVICE ForwardConsumer(const ForwardParams& params, Storage& shared, int consumer)
      : params_(params), shared_(shared), first_row_(consumer * kWarpgroupRows), turns_(consumer) {}

  JAX_ATTN_DEVICE void run() {
    for (uint32_t item = 0; shared_.queue.has(item); ++item) {
      const gpu::Plan& plan = shared_.queue[item];
      const auto scale =
          LogitScale::from(warp::remaining_scale<Features>(params_.problem, plan.scale));
      Softmax softmax(scale.magnitude);
      out_.clear();
      const bool has_keys = ptx::uniform(plan.steps) > 0;
      if constexpr (Tiles::kSplitsTail) {
        if (has_keys) attend(plan, scale, softmax, [] { return Absent{}; });
        store_whole_or_part(plan, softmax);
      } else {
        const auto finish = [&] { return result_of(plan, softmax); };
        (has_keys ? attend(plan, scale, softmax, finish) : finish()).store_output(out_);
      }
      shared_.queue.pop(item);
    }
  }

 private:
  using Features = typename Tiles::Features;
  using Result = warp::ForwardResult<Element>;
  using Scores = Accumulator<Tiles::kStreamed>;
  using Softmax = warp::OnlineSoftmax<Element, Scores, Features::may_have(gpu::kBias)>;

  // In its turn a warpgroup starts two products: this tile's scores, and the previous tile's
  // weights times its values. Its softmax then runs beside the products of the others.
  // Returns `beside_last_product()`.
  template <class Finish>
  JAX_ATTN_DEVICE auto attend(const gpu::Plan& plan, LogitScale scale, Softmax& softmax,
                              Finish beside_last_product) {
    const int steps = ptx::uniform(plan.steps);
    unmasked_ = warp::plainly_seen_keys(
        plan.sequence.visibility, Interval::of_size(plan.first_row + first_row_, kWarpgroupRows),
        scale);

    acquire_queries();
    Scores first_scores;
    const gpu::Step first_step = await_keys();
    turns_.take();
    start_scores(first_scores);
    turns_.pass();
    warp::ElementBits kept = finish_scores<0>(first_scores, plan, first_step, steps == 1);
    softmax.absorb_first(first_scores, weights_);
    drop_weights(kept);

#pragma unroll 1
    for (int left = steps - 1; left > 0; --left) {
      Scores scores;
      const gpu::Step step = await_keys();
      turns_.take();
      start_scores(scores);
      start_values();
      turns_.pass();
      kept = finish_scores<1>(scores, plan, step, left == 1);
      finish_values();
      softmax.absorb(scores, weights_, out_);
      drop_weights(kept);
    }
    start_values();
    const auto result = beside_last_product();
    finish_values();
    return result;
  }

  JAX_ATTN_DEVICE Result result_of(const gpu::Plan& plan, const Softmax& softmax) const {
    return {params_.problem, params_.buffers, plan, first_query(plan), softmax};
  }

  JAX_ATTN_DEVICE void store_whole_or_part(const gpu::Plan& plan, const Softmax& softmax) {
    if (!ptx::uniform(plan.is_part())) return result_of(plan, softmax).store_output(out_);
    warp::store_part(params_.problem, params_.partials, plan, first_row_ + warp_first_row(),
                     softmax, out_);
  }

  JAX_ATTN_DEVICE gpu::Step await_keys() {
    shared_.key_pipeline.wait(key_item_);
    return ptx::load_shared(&shared_.steps[shared_.key_pipeline.stage(key_item_)]);
  }

  // Caps, biases and masks them, all beside the warpgroup's own products. Returns what dropout
  // keeps.
  template <int kStillRunning>
  JAX_ATTN_DEVICE warp::ElementBits finish_scores(Scores& scores, const gpu::Plan& plan,
                                                  gpu::Step step, bool is_last) {
    const Problem& problem = params_.problem;
    const int first_key = ptx::uniform(step.first);
    const bool is_partial = kMayHaveMap<Tiles> && ptx::uniform(step.partial);
    const bool hides =
        is_partial || !unmasked_.contains(Interval::of_size(first_key, Tiles::kStreamed));
    const auto tile = [&] {
      return warp::ScoreTile<Scores, Side::kQueries>{problem, plan.sequence, plan.head,
                                                     first_query(plan), first_key};
    };
    // What takes loads is worked out first. The band alone is left to the branch that applies it.
    warp::ElementBits visible;
    if (kMayHaveMap<Tiles> && hides) visible = tile().template visible<Features>(is_partial);
    const warp::ElementBits kept = tile().template kept<Features>();

    finish_products<kStillRunning>(scores);
    shared_.key_pipeline.release(key_item_++);
    if (!Tiles::kQueryInRegisters && is_last) release_queries();
    warp::apply_soft_cap<Features>(problem, scores, plan.scale);
    warp::apply_bias<Features>(problem, scores, plan.scale, [&](Scores& own, float factor) {
      warp::add_bias(own, tile(), factor);
    });
    if (hides)
      warp::hide_scores<Features>(problem, scores, kMayHaveMap<Tiles> ? visible : tile().in_band(),
                                  plan.scale);
    return kept;
  }

  JAX_ATTN_DEVICE void drop_weights(warp::ElementBits kept) {
    if (Features::has(params_.problem, gpu::kDropout)) weights_.keep_only(kept);
  }

  // Of this warp.
  JAX_ATTN_DEVICE int first_query(const gpu::Plan& plan) const {
    return plan.first_row + first_row_ + warp_first_row();
  }

  JAX_ATTN_DEVICE const auto& query_tile() const {
    return shared_.query[shared_.query_pipeline.stage(query_item_)];
  }

  JAX_ATTN_DEVICE void acquire_queries() {
    shared_.query_pipeline.wait(query_item_);
    if constexpr (Tiles::kQueryInRegisters) {
      load(query_, query_tile(), first_row_);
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
    start_product<Into::kAccumulate, Tiles::kStreamed>(out_, weights_, values);
  }

  JAX_ATTN_DEVICE void finish_values() {
    finish_products<0>(out_);
    shared_.value_pipeline.release(value_item_++);
  }

  const ForwardParams& params_;
  Storage& shared_;
  const int first_row_;
  const Turns<ForwardRoles<Tiles>::kConsumers> turns_;

  Interval unmasked_;  // the keys that need no mask in the present plan

  uint32_t query_item_ = 0;
  uint32_t key_item_ = 0;
  uint32_t value_item_ = 0;

  Operand<Element, Tiles::kHeadSize> query_;  // unused unless kQueryInRegisters
  typename Softmax::Weights weights_;
  Accumulator<Tiles::kValueSize> out_;
};

}  // namespace jax_attn::sm90
