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
  struct KeyTile {
    int batch;
    int head;
    int first_key;
  };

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
    if (plan.keys.steps == 0) load_trailing_values();
    const int key_head = plan.head / params_.problem.group_size();
    constexpr bool kEarlyQuery = Tiles::kQueryStages > 1 || Tiles::kQueryInRegisters;
#pragma unroll 1
    for (int step = 0; step < plan.keys.steps; ++step) {
      const KeyTile tile{plan.batch, key_head, plan.keys.span(step, Tiles::kKeyTile).begin};
      if (kEarlyQuery && step == 0) load_queries(plan);
      load(shared_.key, shared_.key_pipeline, keys_loaded_++, params_.key, tile);
      load_trailing_values();
      if (!kEarlyQuery && step == 0) load_queries(plan);
      trailing_ = tile;
    }
  }

  JAX_ATTN_DEVICE void load_queries(const ForwardPlan& plan) {
    load(shared_.query, shared_.query_pipeline, queries_loaded_++, params_.query,
         {plan.batch, plan.head, plan.first_query});
  }

  JAX_ATTN_DEVICE void load_trailing_values() {
    if (trailing_.batch < 0) return;
    load(shared_.value, shared_.value_pipeline, values_loaded_++, params_.value, trailing_);
    trailing_.batch = -1;
  }

  template <class Tile, int kStages>
  JAX_ATTN_DEVICE static void load(Tile (&stages)[kStages], Pipeline<kStages>& pipeline,
                                   uint32_t item, const CUtensorMap& map, KeyTile tile) {
    stages[pipeline.stage(item)].load(map, tile.batch, tile.first_key, tile.head,
                                      pipeline.acquire_for_copy(item, Tile::kBytes));
  }

  const ForwardParams& params_;
  Storage& shared_;
  KeyTile trailing_{-1, 0, 0};
  uint32_t queries_loaded_ = 0;
  uint32_t keys_loaded_ = 0;
  uint32_t values_loaded_ = 0;
};

}  // namespace jax_attn::sm90
