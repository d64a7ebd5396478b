// What the producer and the consumers of an FP8 block share, and the producer.
#pragma once

#include <cstdint>

#include "cuda/device/fp8/rows.h"
#include "cuda/device/ptx/tma.h"
#include "cuda/device/sm90/fp8/config.h"
#include "cuda/device/sm90/fp8/promoted_sums.h"
#include "cuda/device/sm90/warpgroup.h"
#include "cuda/device/tma/pipeline.h"
#include "cuda/device/tma/shared_tile.h"
#include "cuda/device/tma/work_queue.h"

namespace jax_attn::sm90 {

// Rows of an fp8::Matrix as one side of a product.
template <int kRows>
struct Fp8Operand {
  using Element = Float8;
  static constexpr bool kTransposed = false;

  uint32_t address;

  // Without a swizzle, the leading offset is to the next chunk, and the stride to the next 8 rows.
  JAX_ATTN_DEVICE uint64_t descriptor(int depth) const {
    constexpr uint32_t kLeadingOffset = kRows << 16;
    constexpr uint64_t kStrideOffset = uint64_t{8} << 32;
    return kStrideOffset |
           (address / warp::kChunkBytes + (kLeadingOffset + depth / fp8::kChunkTerms * kRows));
  }
};

template <int kRows, int kDepth>
JAX_ATTN_DEVICE Fp8Operand<kRows> operand_of(const fp8::Matrix<kRows, kDepth>& matrix,
                                             int first_row = 0) {
  return {ptx::shared_address(&matrix.chunks[0][first_row])};
}

template <class Tiles>
struct Fp8Storage {
  using Consumers = Fp8Roles<Tiles>;
  static constexpr int kConsumerThreads = Consumers::kConsumers * kWarpgroupThreads;

  fp8::Tile<Tiles::kHeadSize> tiles[Tiles::kStages];
  OnlyIf<!Tiles::kQueryInRegisters, fp8::Matrix<Tiles::kHeld, Tiles::kHeadSize>> queries;
  PromotedSums<Tiles::kHeadSize, kConsumerThreads> promoted;
  fp8::RowTerms row_terms[kConsumerThreads];
  OnlyIf<Tiles::kMayHaveMap, gpu::Step[Tiles::kStages]> steps;
  Pipeline<Tiles::kStages> pipeline;
  WorkQueue queue;

  JAX_ATTN_DEVICE void initialise() {
    pipeline.initialise(Consumers::kConsumerWarps);
    queue.initialise(Consumers::kConsumerWarps);
  }
};

// The one thread that claims work and loads the tiles.
template <class Tiles>
class Fp8Producer {
 public:
  using Storage = Fp8Storage<Tiles>;

  JAX_ATTN_DEVICE Fp8Producer(const Fp8Params<Tiles::kHeadSize>& params, Storage& shared)
      : params_(params), shared_(shared) {}

  JAX_ATTN_DEVICE void run() {
    shared_.queue.template fill<Tiles>(params_.call.problem, params_.work,
                                       [&](const gpu::Task& task) { load_tiles(task); });
  }

 private:
  // The consumers read their queries straight from memory, and can do nothing until those arrive.
  JAX_ATTN_DEVICE void load_tiles(const gpu::Task& task) {
    if (task.steps == 0) return;
    SharedTile<BFloat16, Tiles::kHeld, Tiles::kHeadSize>::prefetch(
        params_.queries,
        corner_of(params_.call.problem, task.sequence, Side::kQueries, task.head, task.first_row));
    gpu::TileStream stream =
        params_.work.list.template stream<Tiles::kMayHaveMap>(task, Tiles::shape(), task.head);
    const auto* const tiles = params_.call.tiles_of(task);
#pragma unroll 1
    for (int left = task.steps; left > 0; --left, ++item_) {
      const gpu::Step step = stream.take_last();
      const auto* const tile = tiles + params_.call.quantised.tile_from(step.first);
      const int stage = shared_.pipeline.stage(item_);
      shared_.pipeline.acquire_after_loads(item_);
      if constexpr (Tiles::kMayHaveMap) shared_.steps[stage] = step;
      ptx::bulk_load(ptx::shared_address(&shared_.tiles[stage]), tile, sizeof *tile,
                     shared_.pipeline.publish_copies(item_, sizeof *tile));
    }
  }

  const Fp8Params<Tiles::kHeadSize>& params_;
  Storage& shared_;
  uint32_t item_ = 0;
};

}  // namespace jax_attn::sm90
