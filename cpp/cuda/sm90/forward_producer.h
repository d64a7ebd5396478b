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
    const WorkSource& work = params_.work;
    uint32_t item = 0;
    for (int index = work.first(); index < work.schedule.size(); index = work.claim_next()) {
      const ForwardPlan plan = make_plan(work.schedule[index]);
      shared_.queue.push(item++, plan);
      feed(plan);
    }
    shared_.queue.close(item);
    load_trailing_values();
  }

 private:
  struct Origin {
    int batch;
    int row;
    int head;
  };

  static constexpr int kNoBatch = -1;

  // Whether the next plan's queries have room while the present plan is still at work.
  static constexpr bool kQueriesGoFirst = Tiles::kQueryStages > 1 || Tiles::kQueryInRegisters;

  JAX_ATTN_DEVICE ForwardPlan make_plan(WorkItem work) const {
    const Problem& problem = params_.problem;
    const Visibility visibility = problem.visibility(work.batch);
    const Interval queries = Tiling{problem.queries, Tiles::kQueryTile}.span(work.tile);
    return {.batch = work.batch,
            .head = work.head,
            .first_query = queries.begin,
            .keys = TileWalk::over(visibility.seen_by_any(queries), Tiles::kKeyTile),
            .visibility = visibility,
            .scale = LogitScale::from(problem.scale(work.batch))};
  }

  // Values trail their keys by one step, also from one plan into the next, because that is the
  // order in which the consumers free the stages and need them again.
  JAX_ATTN_DEVICE void feed(const ForwardPlan& plan) {
    if (plan.keys.steps == 0) return load_trailing_values();
    const Origin queries{plan.batch, plan.first_query, plan.head};
    if constexpr (kQueriesGoFirst) {
      load_queries(queries);
    } else {
      shared_.query[0].prefetch(params_.query, queries.batch, queries.row, queries.head);
    }
    const int key_head = plan.head / params_.problem.group_size();
#pragma unroll 1
    for (int step = 0; step < plan.keys.steps; ++step) {
      const Origin keys{plan.batch, plan.keys.span(step, Tiles::kKeyTile).begin, key_head};
      load(shared_.key, shared_.key_pipeline, key_item_++, params_.key, keys);
      load_trailing_values();
      trailing_values_ = keys;
      if (!kQueriesGoFirst && step == 0) load_queries(queries);
    }
  }

  JAX_ATTN_DEVICE void load_queries(Origin origin) {
    load(shared_.query, shared_.query_pipeline, query_item_++, params_.query, origin);
  }

  JAX_ATTN_DEVICE void load_trailing_values() {
    if (trailing_values_.batch == kNoBatch) return;
    load(shared_.value, shared_.value_pipeline, value_item_++, params_.value, trailing_values_);
    trailing_values_.batch = kNoBatch;
  }

  template <class Tile, int kStages>
  JAX_ATTN_DEVICE static void load(Tile (&stages)[kStages], Pipeline<kStages>& pipeline,
                                   uint32_t item, const CUtensorMap& map, Origin origin) {
    stages[pipeline.stage(item)].load(map, origin.batch, origin.row, origin.head,
                                      pipeline.acquire_for_copy(item, Tile::kBytes));
  }

  const ForwardParams& params_;
  Storage& shared_;
  Origin trailing_values_{kNoBatch, 0, 0};
  uint32_t query_item_ = 0;
  uint32_t key_item_ = 0;
  uint32_t value_item_ = 0;
};

}  // namespace jax_attn::sm90
