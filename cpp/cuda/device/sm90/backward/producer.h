// The one thread of a backward block that claims work and loads the tiles.
#pragma once

#include <cstdint>

#include "cuda/device/sm90/backward/scratch.h"
#include "cuda/device/sm90/backward/storage.h"

namespace jax_attn::sm90 {

template <class Element, class Tiles>
class BackwardProducer {
 public:
  using Storage = BackwardStorage<Element, Tiles>;

  JAX_ATTN_DEVICE BackwardProducer(const BackwardParams<Tiles>& params, Storage& shared)
      : params_(params), shared_(shared) {}

  JAX_ATTN_DEVICE void run() {
    shared_.queue.template fill<Tiles>(params_.problem, params_.work,
                                       [&](const gpu::Task& task) { load_tiles(task); });
  }

 private:
  static constexpr bool kHoldsKeys = Tiles::kSide == Side::kKeys;

  // The first streamed tiles go ahead of the held ones, because their stage is free a step earlier.
  JAX_ATTN_DEVICE void load_tiles(const gpu::Task& task) {
    if (task.steps == 0) return;
    if constexpr (Tiles::kHeldStages == 1)
      shared_.held[0].prefetch(params_.held.for_scores, held_corner(task));
    shared_.held_for_weights.prefetch(params_.held.for_weights, held_corner(task));
    const gpu::WorkList& list = params_.work.list;
    const uint32_t first_item = item_;
#pragma unroll 1
    for (int head = task.head; head < task.head + list.heads_per_item; ++head) {
      gpu::TileStream stream = list.stream<Tiles::kMayHaveMap>(task, Tiles::shape(), head);
      if (Tiles::kSplitsTail && task.is_part()) stream.keep_last(task.steps);
#pragma unroll 1
      for (int left = list.steps<Tiles::kMayHaveMap>(task, head, stream); left > 0; --left) {
        load_streamed(task, head, stream.take_first());
        if (item_++ == first_item) load_held(task);
      }
    }
  }

  JAX_ATTN_DEVICE Corner corner(const gpu::Task& task, Side side, int query_head, int row) const {
    const Problem& problem = params_.problem;
    const int head = side == Side::kKeys ? problem.key_head(query_head) : query_head;
    return corner_of(problem, task.sequence, side, head, row);
  }

  JAX_ATTN_DEVICE Corner held_corner(const gpu::Task& task) const {
    return corner(task, Tiles::kSide, task.head, task.first_row);
  }

  JAX_ATTN_DEVICE void load_held(const gpu::Task& task) {
    const uint32_t item = held_item_++;
    const Corner source = held_corner(task);
    auto& for_scores = shared_.held[shared_.held_pipeline.stage(item)];
    if constexpr (Tiles::kCentresKeys) {
      shared_.early_pipeline.acquire_after_loads(item);
    } else {
      shared_.held_pipeline.acquire(item);
      for_scores.load(params_.held.for_scores, source,
                      shared_.held_pipeline.publish_copies(item, sizeof for_scores));
      shared_.early_pipeline.acquire(item);
    }
    ptx::Mbarrier& barrier = shared_.early_pipeline.publish_copies(
        item, sizeof shared_.held_for_weights + Tiles::kCentresKeys * sizeof for_scores);
    if constexpr (Tiles::kCentresKeys) for_scores.load(params_.held.for_scores, source, barrier);
    shared_.held_for_weights.load(params_.held.for_weights, source, barrier);
  }

  JAX_ATTN_DEVICE void load_streamed(const gpu::Task& task, int head, gpu::Step step) {
    const ScratchFor<Tiles>& scratch = params_.scratch;
    const Problem& problem = params_.problem;
    const int index = task.place.sequence;
    const int first_pair = Tiles::kOneSided || Tiles::kTakesWholeHeads
                               ? 0
                               : scratch.first_pair(problem, task.sequence, index, head);
    const auto* const statistics = scratch.statistics + scratch.statistics_groups.first_of_queries(
                                                            problem, task.sequence, index, head);
    const Corner source = corner(task, other(Tiles::kSide), head, step.first);
    const int stage = shared_.pipeline.stage(item_);
    kHoldsKeys ? shared_.pipeline.acquire_after_loads(item_) : shared_.pipeline.acquire(item_);
    shared_.steps[stage] = {step, head, first_pair};

    constexpr int kBytes = sizeof(typename Storage::Streamed);
    if constexpr (kHoldsKeys) {
      const StatisticsCopy copy(shared_.statistics[stage], statistics, step.first);
      ptx::Mbarrier& barrier = shared_.pipeline.publish_copies(item_, kBytes + copy.bytes());
      shared_.streamed[stage].load(params_.streamed, source, barrier);
      copy.start(barrier);
    } else {
      shared_.streamed[stage].load(params_.streamed, source,
                                   shared_.pipeline.publish_copies(item_, kBytes));
    }
  }

  const BackwardParams<Tiles>& params_;
  Storage& shared_;
  uint32_t held_item_ = 0;
  uint32_t item_ = 0;
};

}  // namespace jax_attn::sm90
