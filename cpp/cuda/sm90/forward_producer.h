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
    if constexpr (kIsPaired<Tiles>) {
      run_in_pair();
    } else {
      shared_.queue.template fill<Tiles>(params_.problem, params_.work, [&](const gpu::Plan& plan) {
        if (plan.steps == 0) return load_trailing_values();
        feed(plan,
             params_.work.list.stream<kMayHaveMap<Tiles>>(plan, shape_of<Tiles>(), plan.head));
      });
      load_trailing_values();
    }
  }

 private:
  static constexpr int kNoSequence = -1;

  // Whether the next plan's queries have room while the present plan is still at work.
  static constexpr bool kQueriesGoFirst = Tiles::kHeldStages > 1 || Tiles::kQueryInRegisters;

  JAX_ATTN_DEVICE void run_in_pair() {
    const gpu::WorkList& list = params_.work.list;
    const gpu::TileShape shape = params_.pairing.shape_of_item(shape_of<Tiles>());
    for (;;) {
      shared_.pair_queue.request(query_item_, params_.work.claimed);
      const int index = shared_.pair_queue.await(query_item_);
      if (index >= list.size()) break;
      const gpu::Plan both = list.plan_or_part<false>(params_.problem, shape, index);
      feed(shared_.queue.push(query_item_, params_.pairing.share_of(both, PairQueue::rank())),
           list.stream<false>(both, shape, both.head));
    }
    shared_.queue.close(query_item_);
    load_trailing_values();
    // A block must outlive the other's last arrivals at its barriers.
    shared_.key_pipeline.drain(key_item_);
    shared_.value_pipeline.drain(value_item_);
  }

  // Values trail their keys by one step, also from one plan into the next, because that is the
  // order in which the consumers free the stages and need them again.
  JAX_ATTN_DEVICE void feed(const gpu::Plan& plan, gpu::TileStream stream) {
    kQueriesGoFirst ? load_queries(plan) : prefetch_queries(plan);
    const Problem& problem = params_.problem;
    Corner keys = corner_of(problem, plan.sequence, Side::kKeys, problem.key_head(plan.head));
#pragma unroll 1
    for (int index = 0; index < plan.steps; ++index) {
      const gpu::Step step = stream.take_last();
      keys.row = step.first;
      load_keys(plan, keys, step);
      load_trailing_values();
      trailing_values_ = keys;
      if (!kQueriesGoFirst && index == 0) load_queries(plan);
    }
  }

  JAX_ATTN_DEVICE Corner query_corner(const gpu::Plan& plan, int consumer) const {
    return corner_of(params_.problem, plan.sequence, Side::kQueries, plan.head,
                     plan.first_row + consumer * kWarpgroupRows);
  }

  JAX_ATTN_DEVICE void prefetch_queries(const gpu::Plan& plan) const {
#pragma unroll
    for (int consumer = 0; consumer < Storage::kConsumers; ++consumer) {
      Storage::QueryTile::prefetch(params_.query, query_corner(plan, consumer));
    }
  }

  JAX_ATTN_DEVICE void load_queries(const gpu::Plan& plan) {
    const uint32_t item = query_item_++;
#pragma unroll
    for (int consumer = 0; consumer < Storage::kConsumers; ++consumer) {
      auto& pipeline = shared_.query_pipelines[consumer];
      Tiles::kQueryInRegisters ? pipeline.acquire_after_loads(item) : pipeline.acquire(item);
      shared_.query[consumer][pipeline.stage(item)].load(
          params_.query, query_corner(plan, consumer),
          pipeline.publish_copies(item, Storage::QueryTile::kBytes));
    }
  }

  JAX_ATTN_DEVICE void load_keys(const gpu::Plan& plan, Corner corner, gpu::Step step) {
    constexpr int kBytes =
        Storage::KeyTile::kBytes + Tiles::kStagesBias * Storage::BiasTile::kBytes;
    auto& pipeline = shared_.key_pipeline;
    const uint32_t item = key_item_++;
    Tiles::kStagesBias ? pipeline.acquire_after_loads(item) : pipeline.acquire(item);
    shared_.steps[pipeline.stage(item)] = step;
    ptx::Mbarrier& barrier = pipeline.publish_copies(item, kBytes);
    load_streamed(shared_.key[pipeline.stage(item)], params_.key, corner, barrier);
    if constexpr (Tiles::kStagesBias) {
      const int plane = params_.problem.bias.shape.plane(plan.sequence.batch, plan.head);
      shared_.bias[pipeline.stage(item)].load(params_.bias, {plane, 0, plan.first_row}, barrier,
                                              step.first);
    }
  }

  JAX_ATTN_DEVICE void load_trailing_values() {
    if (trailing_values_.sequence == kNoSequence) return;
    auto& pipeline = shared_.value_pipeline;
    const uint32_t item = value_item_++;
    pipeline.acquire(item);
    load_streamed(shared_.value[pipeline.stage(item)], params_.value, trailing_values_,
                  pipeline.publish_copies(item, Storage::ValueTile::kBytes));
    trailing_values_.sequence = kNoSequence;
  }

  template <class Tile>
  JAX_ATTN_DEVICE static void load_streamed(Tile& tile, const CUtensorMap& map, Corner corner,
                                            ptx::Mbarrier& barrier) {
    if constexpr (kIsPaired<Tiles>) {
      tile.load_in_pair(map, corner, barrier, PairQueue::rank());
    } else {
      tile.load(map, corner, barrier);
    }
  }

  const ForwardParams& params_;
  Storage& shared_;
  Corner trailing_values_{kNoSequence, 0, 0};
  uint32_t query_item_ = 0;
  uint32_t key_item_ = 0;
  uint32_t value_item_ = 0;
};

}  // namespace jax_attn::sm90
