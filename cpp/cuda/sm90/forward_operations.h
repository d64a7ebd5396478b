// What a forward warpgroup does with the tiles in shared memory: it waits for them, multiplies
// them, makes logits of the scores, and releases them.
#pragma once

#include <cstdint>

#include "cuda/sm90/forward_block.h"
#include "cuda/sm90/matmul.h"
#include "cuda/warp/logits.h"

namespace jax_attn::sm90 {

template <class Element, class Tiles>
class ForwardOperations {
 public:
  using Storage = ForwardStorage<Element, Tiles>;
  using Features = typename Tiles::Features;
  using Scores = Accumulator<Tiles::kStreamed>;
  using Weights = Operand<Element, Tiles::kStreamed>;
  using Out = Accumulator<Tiles::kValueSize>;

  JAX_ATTN_DEVICE ForwardOperations(const Problem& problem, Storage& shared, int consumer)
      : problem_(problem), shared_(shared), consumer_(consumer) {}

  // Of this warp.
  JAX_ATTN_DEVICE int first_in_tile() const { return first_row() + warp_first_row(); }

  // Comes before a plan's first `finish_scores`. Returns what turns its results into logits.
  JAX_ATTN_DEVICE float begin(const gpu::Plan& plan) {
    scale_ = plan.scale;
    const auto remaining = LogitScale::from(warp::remaining_scale<Features>(problem_, scale_));
    const Interval rows = Interval::of_size(plan.first_row + first_row(), kWarpgroupRows);
    unmasked_ = warp::plainly_seen_keys(plan.sequence.visibility, rows, remaining);
    return remaining.magnitude;
  }

  JAX_ATTN_DEVICE void await_queries() {
    query_pipeline().wait(query_item_);
    if constexpr (Tiles::kQueryInRegisters) {
      load(query_, query_tile(), 0);
      query_pipeline().release(query_item_++);
    }
  }

  JAX_ATTN_DEVICE void await_keys() const { shared_.key_pipeline.wait(key_item_); }

  // Of the keys that were awaited last.
  JAX_ATTN_DEVICE gpu::Step step() const { return ptx::load_shared(&shared_.steps[key_stage()]); }

  JAX_ATTN_DEVICE void start_scores(Scores& scores) {
    const auto keys = operand(shared_.key[key_stage()].rows());
    if constexpr (Tiles::kQueryInRegisters) {
      start_product<Into::kOverwrite, Tiles::kHeadSize>(scores, query_, keys);
    } else {
      const auto queries = operand(query_tile().rows());
      start_product<Into::kOverwrite, Tiles::kHeadSize>(
          scores, Tiles::kHeadSize > 192 ? queries.afresh() : queries, keys);
    }
  }

  // Caps, biases and masks them, all beside the warpgroup's own products. Returns what dropout
  // keeps.
  template <int kStillRunning>
  JAX_ATTN_DEVICE warp::ElementBits finish_scores(Scores& scores, const gpu::Plan& plan,
                                                  gpu::Step step, bool is_last) {
    const int first_key = ptx::uniform(step.first);
    const bool is_partial = kMayHaveMap<Tiles> && ptx::uniform(step.partial);
    const bool hides =
        is_partial || !unmasked_.contains(Interval::of_size(first_key, Tiles::kStreamed));
    const auto tile = [&] {
      return ScoreTile{problem_, plan.sequence, plan.head, plan.first_row + first_in_tile(),
                       first_key};
    };
    // What takes loads is worked out first. The band alone is left to the branch that applies it.
    warp::ElementBits visible;
    if (kMayHaveMap<Tiles> && hides) visible = tile().template visible<Features>(is_partial);
    const warp::ElementBits kept = tile().template kept<Features>();

    const StagedBias bias = finish_product_and_release<kStillRunning>(scores, is_last);
    warp::apply_soft_cap<Features>(problem_, scores, scale_);
    warp::apply_bias<Features>(problem_, scores, scale_, [&](Scores& own, float factor) {
      if constexpr (Tiles::kStagesBias) {
        warp::add_bias(own, bias, factor);
      } else {
        warp::add_bias(own, tile(), factor);
      }
    });
    if (hides) {
      warp::hide_scores<Features>(problem_, scores, kMayHaveMap<Tiles> ? visible : tile().in_band(),
                                  scale_);
    }
    return kept;
  }

  JAX_ATTN_DEVICE void start_values(Out& out, Weights& weights) {
    const auto values = operand(shared_.value[shared_.value_pipeline.stage(value_item_)].columns());
    shared_.value_pipeline.wait(value_item_);
    start_product<Into::kAccumulate, Tiles::kStreamed>(out, weights, values);
  }

  template <int kStillRunning>
  JAX_ATTN_DEVICE void finish_values(Out& out) {
    finish_products<kStillRunning>(out);
    release(shared_.value_pipeline, value_item_++);
  }

 private:
  using ScoreTile = warp::ScoreTile<Scores, Side::kQueries>;
  using StagedBias = OnlyIf<Tiles::kStagesBias, Operand<Element, Tiles::kStreamed>>;

  // Returns the bias, if that came with the keys.
  template <int kStillRunning>
  JAX_ATTN_DEVICE StagedBias finish_product_and_release(Scores& scores, bool is_last) {
    StagedBias bias;
    constexpr bool kLoadsFirst = Tiles::kStagesBias && Storage::kConsumers == 2;  // three lack room
    if constexpr (!kLoadsFirst) finish_products<kStillRunning>(scores);
    if constexpr (Tiles::kStagesBias) load(bias, shared_.bias[key_stage()], first_row());
    if constexpr (kLoadsFirst) finish_products<kStillRunning>(scores);
    release(shared_.key_pipeline, key_item_++);
    if constexpr (!Tiles::kQueryInRegisters) {
      query_pipeline().release_if(is_last, query_item_);
      query_item_ += is_last;
    }
    return bias;
  }

  JAX_ATTN_DEVICE static void release(Pipeline<Tiles::kStages>& pipeline, uint32_t item) {
    kIsPaired<Tiles> ? pipeline.template release_in_cluster<2>(item) : pipeline.release(item);
  }

  template <class Side>
  JAX_ATTN_DEVICE static Side operand(Side side) {
    return kIsPaired<Tiles> ? side.in_cluster() : side;
  }

  JAX_ATTN_DEVICE int first_row() const { return consumer_ * kWarpgroupRows; }
  JAX_ATTN_DEVICE int key_stage() const { return shared_.key_pipeline.stage(key_item_); }
  JAX_ATTN_DEVICE auto& query_pipeline() const { return shared_.query_pipelines[consumer_]; }
  JAX_ATTN_DEVICE const auto& query_tile() const {
    return shared_.query[consumer_][query_pipeline().stage(query_item_)];
  }

  const Problem& problem_;
  Storage& shared_;
  const int consumer_;

  float scale_;
  Interval unmasked_;  // the keys that need no mask in the present plan

  uint32_t query_item_ = 0;
  uint32_t key_item_ = 0;
  uint32_t value_item_ = 0;

  OnlyIf<Tiles::kQueryInRegisters, Operand<Element, Tiles::kHeadSize>> query_;
};

}  // namespace jax_attn::sm90
