// The one thread of a forward block that claims work and feeds the tiles.
#pragma once

#include <cstdint>

#include "cuda/sm90/forward_block.h"

namespace jax_attn::sm90 {

template <class Element, class Tiles>
class ForwardProducer {
 public:
  using Storage = ForwardStorage<Element, Tiles>;

  JAX_ATTN_DEVICE ForwardProducer(const ForwardParams& params, Storage& shared)
      : params_(params), shared_(shared) {}

  JAX_ATTN_DEVICE void run() {
    ptx::prefetch_tensor_map(params_.query);
    ptx::prefetch_tensor_map(params_.key);
    ptx::prefetch_tensor_map(params_.value);
    shared_.queue.template fill<Tiles>(params_.problem, params_.work,
                                       [&](const gpu::Plan& plan) { feed(plan); });
    load_trailing_values();
  }

 private:
  static constexpr int kNoSequence = -1;

  // Whether the next plan's queries have room while the present plan is still at work.
  static constexpr bool kQueriesGoFirst = Tiles::kHeldStages > 1 || Tiles::kQueryInRegisters;

  // Values trail their keys by one step, also from one plan into the next, because that is the
  // order in which the consumers free the stages and need them again.
  JAX_ATTN_DEVICE void feed(const gpu::Plan& plan) {
    if (plan.steps == 0) return load_trailing_values();
    if constexpr (kQueriesGoFirst) {
      load_queries(plan);
    } else {
      shared_.query[0].prefetch(params_.query, query_corner(plan));
    }
    const Problem& problem = params_.problem;
    gpu::TileStream stream =
        params_.work.list.stream<kMayHaveMap<Tiles>>(plan, shape_of<Tiles>(), plan.head);
    Corner keys = corner_of(problem, plan.sequence, Side::kKeys, problem.key_head(plan.head));
#pragma unroll 1
    for (int index = 0; index < plan.steps; ++index) {
      const gpu::Step step = stream.take_last();
      keys.row = step.first;
      load_keys(keys, step);
      load_trailing_values();
      trailing_values_ = keys;
      if (!kQueriesGoFirst && index == 0) load_queries(plan);
    }
  }

  JAX_ATTN_DEVICE Corner query_corner(const gpu::Plan& plan) const {
    return corner_of(params_.problem, plan.sequence, Side::kQueries, plan.head, plan.first_row);
  }

  JAX_ATTN_DEVICE void load_queries(const gpu::Plan& plan) {
    shared_.query_pipeline.acquire(query_item_);
    load(shared_.query, shared_.query_pipeline, query_item_++, params_.query, query_corner(plan));
  }

  JAX_ATTN_DEVICE void load_keys(Corner corner, gpu::Step step) {
    shared_.key_pipeline.acquire(key_item_);
    shared_.steps[shared_.key_pipeline.stage(key_item_)] = step;
    load(shared_.key, shared_.key_pipeline, key_item_++, params_.key, corner);
  }

  JAX_ATTN_DEVICE void load_trailing_values() {
    if (trailing_values_.sequence == kNoSequence) return;
    const uint32_t item = value_item_++;
    shared_.value_pipeline.acquire(item);
    load(shared_.value, shared_.value_pipeline, item, params_.value, trailing_values_);
    trailing_values_.sequence = kNoSequence;
  }

  template <class Tile, int kStages>
  JAX_ATTN_DEVICE static void load(Tile (&stages)[kStages], Pipeline<kStages>& pipeline,
                                   uint32_t item, const CUtensorMap& map, Corner corner) {
    stages[pipeline.stage(item)].load(map, corner, pipeline.publish_copies(item, Tile::kBytes));
  }

  const ForwardParams& params_;
  Storage& shared_;
  Corner trailing_values_{kNoSequence, 0, 0};
  uint32_t query_item_ = 0;
  uint32_t key_item_ = 0;
  uint32_t value_item_ = 0;
};

}  // namespace jax_attn::sm90
