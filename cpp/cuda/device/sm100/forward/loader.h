// The one thread of a forward block that claims work and loads the tiles.
#pragma once

#include "cuda/device/sm100/forward/storage.h"

namespace jax_attn::sm100 {

template <class Tiles>
class ForwardLoader {
  using Tile = typename ForwardStorage<Tiles>::Tile;

 public:
  JAX_ATTN_DEVICE ForwardLoader(const ForwardParams<Tiles::kHead>& params,
                                ForwardStorage<Tiles>& shared)
      : params_(params), shared_(shared) {}

  JAX_ATTN_DEVICE void run() {
    uint32_t item = 0;
    for (int index = ptx::block_index(); index < params_.work.size(); index = claim_after(index)) {
      const gpu::Task task = params_.work.template task_or_part<!Tiles::kInFloat8>(
          params_.problem, Tiles::shape(), index);
      if (task.exists(Side::kQueries)) load_tiles(shared_.queue.push(item++, task));
    }
    shared_.queue.close(item);

    // The block must outlive the tensor cores' last arrivals.
    shared_.pipeline.drain(streamed_);
    if constexpr (!Tiles::kInFloat8) {
      for (auto& tile : shared_.tiles) tile.queries.drain(query_item_);
    }
  }

 private:
  JAX_ATTN_DEVICE int claim_after(int index) const {
    return ptx::block_count() + (params_.claimed ? ptx::fetch_add(params_.claimed, 1) : index);
  }

  JAX_ATTN_DEVICE void load_tiles(const gpu::Task& task) {
    gpu::TileStream stream =
        params_.work.template stream<!Tiles::kInFloat8>(task, Tiles::shape(), task.head);
#pragma unroll 1
    for (int index = 0; index < task.steps; ++index) {
      const int first_key = stream.take_last().first;
      if constexpr (Tiles::kInFloat8) {
        const auto& tile = params_.quantised_tile(task, first_key);
        copy_next(&tile.keys);
        copy_next(&tile.values);
      } else {
        const Problem& problem = params_.problem;
        const Corner corner = tma::corner_of(problem, task.sequence, Side::kKeys,
                                             problem.key_head(task.head), first_key);
        load_next(params_.key, corner);
        if (index == 0) load_queries(task);
        load_next(params_.value, corner);
      }
    }
  }

  JAX_ATTN_DEVICE void load_queries(const gpu::Task& task) {
    for (int i = 0; i < Tiles::kQueryTiles; ++i) {
      Pipeline<1>& pipeline = shared_.tiles[i].queries;
      pipeline.acquire(query_item_);
      const Corner corner = tma::corner_of(params_.problem, task.sequence, Side::kQueries,
                                           task.head, task.first_row + i * kTile);
      shared_.queries[i].load(params_.query, corner,
                              pipeline.publish_copies(query_item_, sizeof(Tile)));
    }
    ++query_item_;
  }

  JAX_ATTN_DEVICE Tile& acquire() {
    shared_.pipeline.acquire(streamed_);
    return shared_.streamed[shared_.pipeline.stage(streamed_)];
  }

  JAX_ATTN_DEVICE void load_next(const TensorMap& map, Corner corner) {
    Tile& stage = acquire();
    stage.load(map, corner, shared_.pipeline.publish_copies(streamed_++, sizeof stage));
  }

  JAX_ATTN_DEVICE void copy_next(const void* source) {
    Tile& stage = acquire();
    ptx::bulk_load(ptx::shared_address(&stage), source, sizeof stage,
                   shared_.pipeline.publish_copies(streamed_++, sizeof stage));
  }

  const ForwardParams<Tiles::kHead>& params_;
  ForwardStorage<Tiles>& shared_;
  uint32_t streamed_ = 0;
  uint32_t query_item_ = 0;
};

}  // namespace jax_attn::sm100
