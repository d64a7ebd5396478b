// The shared memory of a forward block, and its producer: one thread that claims work and loads
// tiles.
#pragma once

#include "cuda/device/scores/function.h"
#include "cuda/device/sm90/cluster_queue.h"
#include "cuda/device/sm90/forward/config.h"
#include "cuda/device/tma/pipeline.h"
#include "cuda/device/tma/shared_tile.h"
#include "cuda/device/tma/work_queue.h"

#include <cstdint>

namespace jax_attn::sm90 {

// Every item has keys, so their stages keep the two producers within a few items of each other.
using PairQueue = ClusterQueue<2, 8>;

template <class Element, class Tiles>
struct ForwardStorage {
  static constexpr int kConsumers = ForwardRoles<Tiles>::kConsumers;
  using QueryTile = SharedTile<Element, kWarpgroupRows, Tiles::kHeadSize>;
  using KeyTile = SharedTile<Element, Tiles::kStreamed, Tiles::kHeadSize>;
  using ValueTile = SharedTile<Element, Tiles::kStreamed, Tiles::kValueSize>;
  using BiasTile = SharedTile<Element, Tiles::kHeld, Tiles::kStreamed>;

  QueryTile query[kConsumers][Tiles::kHeldStages];
  KeyTile key[Tiles::kStages];
  ValueTile value[Tiles::kStages];
  OnlyIf<Tiles::kStagesBias, BiasTile[Tiles::kStages]> bias;  // comes with the keys
  gpu::Step steps[Tiles::kStages];                            // where each tile of keys lies

  // A consumer is done with its queries a turn before the next one, and a tile of keys is free a
  // whole step before its values.
  Pipeline<Tiles::kHeldStages> query_pipelines[kConsumers];
  Pipeline<Tiles::kStages> key_pipeline;
  Pipeline<Tiles::kStages> value_pipeline;
  WorkQueue queue;
  OnlyIf<kIsPaired<Tiles>, PairQueue> pair_queue;

  JAX_ATTN_DEVICE void initialise() {
    constexpr int kWarps = ForwardRoles<Tiles>::kConsumerWarps;
    for (auto& pipeline : query_pipelines) pipeline.initialise(kWarpgroupWarps);
    key_pipeline.initialise(kWarps * Tiles::kClusterBlocks);
    value_pipeline.initialise(kWarps * Tiles::kClusterBlocks);
    queue.initialise(kWarps);
    if constexpr (kIsPaired<Tiles>) pair_queue.initialise();
  }
};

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
      shared_.queue.template fill<Tiles>(params_.problem, params_.work, [&](const gpu::Task& task) {
        if (task.steps == 0) return load_trailing_values();
        load_tiles(task,
                   params_.work.list.stream<Tiles::kMayHaveMap>(task, Tiles::shape(), task.head));
      });
      load_trailing_values();
    }
  }

 private:
  static constexpr int kNoSequence = -1;

  // Whether the next task's queries have room while the present task is still at work.
  static constexpr bool kQueriesGoFirst = Tiles::kHeldStages > 1 || Tiles::kQueryInRegisters;

  JAX_ATTN_DEVICE void run_in_pair() {
    const gpu::WorkList& list = params_.work.list;
    const gpu::TileShape shape = params_.pairing.shape_of_item(Tiles::shape());
    for (;;) {
      shared_.pair_queue.request(query_item_, params_.work.claimed);
      const int index = shared_.pair_queue.await(query_item_);
      if (index >= list.size()) break;
      const gpu::Task both = list.task_or_part<false>(params_.problem, shape, index);
      load_tiles(shared_.queue.push(query_item_, params_.pairing.share_of(both, PairQueue::rank())),
                 list.stream<false>(both, shape, both.head));
    }
    shared_.queue.close(query_item_);
    load_trailing_values();
    // A block must outlive the other's last arrivals at its barriers.
    shared_.key_pipeline.drain(key_item_);
    shared_.value_pipeline.drain(value_item_);
  }

  // Values trail their keys by one step, also from one task into the next, because that is the
  // order in which the consumers free the stages and need them again.
  JAX_ATTN_DEVICE void load_tiles(const gpu::Task& task, gpu::TileStream stream) {
    kQueriesGoFirst ? load_queries(task) : prefetch_queries(task);
    const Problem& problem = params_.problem;
    Corner keys = corner_of(problem, task.sequence, Side::kKeys, problem.key_head(task.head));
    const int later = tiles_past_diagonal(task, stream);
#pragma unroll 1
    for (int index = 0; index < task.steps; ++index) {
      gpu::Step step = stream.take_last();
      step.first -= (index + later < task.steps ? later : later - task.steps) * Tiles::kStreamed;
      keys.row = step.first;
      load_keys(task, keys, step);
      load_trailing_values();
      trailing_values_ = keys;
      if (!kQueriesGoFirst && index == 0) load_queries(task);
    }
  }

  // Under a score function, logits are usually largest near the diagonal. So the tiles past that
  // go last, and the softmax seldom has to raise its reference.
  JAX_ATTN_DEVICE int tiles_past_diagonal(const gpu::Task& task, gpu::TileStream stream) const {
    if constexpr (Tiles::Features::may_have(kScoreFunction) && !Tiles::kMayHaveMap) {
      const warp::PlacedFunction function(params_.problem.score_function, task.sequence.batch,
                                          task.sequence.queries.begin);
      const ScoreIndex corner = function.moved({0, 0, task.first_row, stream.take_last().first});
      return clamp(op::sub_s32(corner.key, corner.query) / Tiles::kStreamed, 0, task.steps - 1);
    }
    return 0;
  }

  JAX_ATTN_DEVICE Corner query_corner(const gpu::Task& task, int consumer) const {
    const ConsumerShare<Tiles> share(consumer);
    return corner_of(params_.problem, task.sequence, Side::kQueries, task.head + share.heads,
                     task.first_row + share.rows);
  }

  JAX_ATTN_DEVICE void prefetch_queries(const gpu::Task& task) const {
#pragma unroll
    for (int consumer = 0; consumer < Storage::kConsumers; ++consumer) {
      Storage::QueryTile::prefetch(params_.query, query_corner(task, consumer));
    }
  }

  JAX_ATTN_DEVICE void load_queries(const gpu::Task& task) {
    const uint32_t item = query_item_++;
#pragma unroll
    for (int consumer = 0; consumer < Storage::kConsumers; ++consumer) {
      auto& pipeline = shared_.query_pipelines[consumer];
      Tiles::kQueryInRegisters ? pipeline.acquire_after_loads(item) : pipeline.acquire(item);
      shared_.query[consumer][pipeline.stage(item)].load(
          params_.query, query_corner(task, consumer),
          pipeline.publish_copies(item, Storage::QueryTile::kBytes));
    }
  }

  JAX_ATTN_DEVICE void load_keys(const gpu::Task& task, Corner corner, gpu::Step step) {
    constexpr int kBytes =
        Storage::KeyTile::kBytes + Tiles::kStagesBias * Storage::BiasTile::kBytes;
    auto& pipeline = shared_.key_pipeline;
    const uint32_t item = key_item_++;
    Tiles::kStagesBias ? pipeline.acquire_after_loads(item) : pipeline.acquire(item);
    shared_.steps[pipeline.stage(item)] = step;
    ptx::Mbarrier& barrier = pipeline.publish_copies(item, kBytes);
    load_streamed(shared_.key[pipeline.stage(item)], params_.key, corner, barrier);
    if constexpr (Tiles::kStagesBias) {
      const int plane = params_.problem.bias.shape.plane(task.sequence.batch, task.head);
      shared_.bias[pipeline.stage(item)].load(params_.bias, {plane, 0, task.first_row}, barrier,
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
  JAX_ATTN_DEVICE static void load_streamed(Tile& tile, const TensorMap& map, Corner corner,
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
