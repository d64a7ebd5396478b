// The one thread of a backward block that claims work and feeds the tiles.
#pragma once

#include <cstdint>

#include "cuda/sm90/backward_block.h"

namespace jax_attn::sm90 {

template <class Element, class Tiles>
class BackwardProducer {
 public:
  using Storage = BackwardStorage<Element, Tiles>;

  JAX_ATTN_DEVICE BackwardProducer(const BackwardParams<Tiles>& params, Storage& shared)
      : params_(params), shared_(shared) {}

  JAX_ATTN_DEVICE void run() {
    const WorkSource& work = params_.work;
    uint32_t item = 0;
    for (int index = work.first(); index < work.schedule.size(); index = work.claim_next()) {
      const BackwardPlan plan = make_plan(work.schedule[index]);
      shared_.queue.push(item++, plan);
      feed(plan);
    }
    shared_.queue.close(item);
  }

 private:
  JAX_ATTN_DEVICE BackwardPlan make_plan(WorkItem work) const {
    const Problem& problem = params_.problem;
    const Visibility visibility = problem.visibility(work.batch).transposed();
    const Interval keys = Tiling{visibility.rows, Tiles::kKeyTile}.span(work.tile);
    const Tiling queries{visibility.columns, Tiles::kQueryTile};
    const int first_head = work.head * params_.heads_per_item;
    return {.batch = work.batch,
            .first_head = first_head,
            .key_head = first_head / problem.group_size(),
            .first_key = keys.begin,
            .query_tiles = queries.tiles_over(visibility.seen_by_any(keys)),
            .visibility = visibility,
            .scale = problem.scale(work.batch)};
  }

  // The first queries go ahead of the keys, because a query stage is free a step earlier.
  JAX_ATTN_DEVICE void feed(const BackwardPlan& plan) {
    if (plan.query_tiles.empty()) return;
    if constexpr (Tiles::kKeyStages == 1) {
      Storage::KeyTile::prefetch(params_.key, plan.batch, plan.first_key, plan.key_head);
      Storage::KeyTile::prefetch(params_.value, plan.batch, plan.first_key, plan.key_head);
    }
#pragma unroll 1
    for (int head = 0; head < params_.heads_per_item; ++head) {
#pragma unroll 1
      for (int tile = plan.query_tiles.begin; tile < plan.query_tiles.end; ++tile) {
        load_queries(plan, plan.first_head + head, tile);
        if (head == 0 && tile == plan.query_tiles.begin) load_keys(plan);
      }
    }
  }

  JAX_ATTN_DEVICE void load_keys(const BackwardPlan& plan) {
    const int stage = shared_.key_pipeline.stage(key_item_);
    ptx::Mbarrier& barrier =
        shared_.key_pipeline.acquire_for_copy(key_item_++, 2 * Storage::KeyTile::kBytes);
    shared_.key[stage].load(params_.key, plan.batch, plan.first_key, plan.key_head, barrier);
    shared_.value[stage].load(params_.value, plan.batch, plan.first_key, plan.key_head, barrier);
  }

  JAX_ATTN_DEVICE void load_queries(const BackwardPlan& plan, int head, int tile) {
    constexpr int kStatisticsBytes = sizeof(RowStatistics<Tiles::kQueryTile>);
    const int first_query = Tiling{plan.visibility.columns, Tiles::kQueryTile}.start(tile);
    const int64_t tile_index = params_.scratch.tile_index(params_.problem, plan.batch, head, tile);
    const int stage = shared_.query_pipeline.stage(query_item_);
    ptx::Mbarrier& barrier = shared_.query_pipeline.acquire_for_copy(
        query_item_++, 2 * Storage::QueryTile::kBytes + kStatisticsBytes);
    shared_.query[stage].load(params_.query, plan.batch, first_query, head, barrier);
    shared_.d_out[stage].load(params_.d_out, plan.batch, first_query, head, barrier);
    ptx::bulk_load(ptx::shared_address(&shared_.statistics[stage]),
                   params_.scratch.statistics + tile_index, kStatisticsBytes, barrier);
  }

  const BackwardParams<Tiles>& params_;
  Storage& shared_;
  uint32_t key_item_ = 0;
  uint32_t query_item_ = 0;
};

}  // namespace jax_attn::sm90
