// What the producer and the consumers of the kernel for a shared bias have in common, and the
// producer.
#pragma once

#include <cstdint>

#include "cuda/device/sm90/backward/scratch.h"
#include "cuda/device/sm90/backward/storage.h"
#include "cuda/device/sm90/shared_bias/config.h"

namespace jax_attn::sm90 {

// The same keys of neighbouring entries. Where those run out, a spare consumer repeats the last
// entry and writes nothing.
template <int kEntries>
struct GroupTask {
  gpu::Task entries[kEntries];
  int live_entries;
};

template <class Tiles>
struct SharedBiasStorage {
  static constexpr int kHalves = Tiles::kHeld / kWarpgroupRows;
  using Statistics = typename Tiles::Scratch::Statistics;
  using ScoreTile = SharedTile<BFloat16, Tiles::kStreamed, Tiles::kHeld>;

  SideTiles<BFloat16, Tiles::kHeld, Tiles> keys[Tiles::kEntries];
  SideTiles<BFloat16, Tiles::kStreamed, Tiles> queries[Tiles::kStages][Tiles::kEntries];
  ScoreTile d_scores[Exchange::kBuffers][Tiles::kEntries];
  SharedTile<BFloat16, Tiles::kStreamed, kWarpgroupRows>
      bias[Tiles::kBiasStages];  // of half the keys
  Statistics statistics[Tiles::kStages][Tiles::kEntries][Tiles::kStreamed / Statistics::kQueries];

  Pipeline<1> key_pipeline;
  Pipeline<Tiles::kStages> query_pipeline;
  Pipeline<Tiles::kBiasStages> bias_pipeline;
  Exchange exchange;
  TaskQueue<GroupTask<Tiles::kEntries>, 2> queue;

  JAX_ATTN_DEVICE void initialise() {
    constexpr int kWarps = SharedBiasRoles::kConsumerWarps;
    key_pipeline.initialise(kWarps, Tiles::kEntries);
    query_pipeline.initialise(kWarps, Tiles::kEntries);
    bias_pipeline.initialise(kWarps);
    exchange.initialise(kWarps);
    queue.initialise(kWarps);
  }
};

// Calls `visit(head, first query, whether it is the task's first step)`, alike for every role.
template <class Tiles, class Visit>
JAX_ATTN_DEVICE void for_each_step(const gpu::WorkList& work, const gpu::Task& task, Visit visit) {
  gpu::TileStream stream = work.stream<false>(task, Tiles::shape(), task.head);
  const int first = stream.take_first().first;
  const int end = first + (stream.candidates() + 1) * Tiles::kStreamed;
#pragma unroll 1
  for (int member = 0; member < work.heads_per_item; ++member) {
#pragma unroll 1
    for (int query = first; query < end; query += Tiles::kStreamed)
      visit(task.head + member, query, member == 0 && query == first);
  }
}

template <class Tiles>
class SharedBiasProducer {
  using Task = GroupTask<Tiles::kEntries>;

 public:
  using Storage = SharedBiasStorage<Tiles>;

  JAX_ATTN_DEVICE SharedBiasProducer(const SharedBiasParams<Tiles>& params, Storage& shared)
      : params_(params), problem_(params.problem), shared_(shared) {}

  JAX_ATTN_DEVICE void run() {
    for (int index = ptx::block_index(); index < params_.work.size();
         index += ptx::block_count(), ++item_) {
      const Task& task = shared_.queue.emplace(item_, [&](Task& own) { describe(own, index); });
      if (task.entries[0].steps == 0) {
        load_keys(task);  // so that they are numbered as the items are
        continue;
      }
      for_each_step<Tiles>(params_.work, task.entries[0], [&](int head, int query, bool is_first) {
        load_queries(task, head, query);
        load_bias(task.entries[0], head, query, 0);
        if (is_first) load_keys(task);
        load_bias(task.entries[0], head, query, 1);
      });
    }
    shared_.queue.close(item_);
  }

 private:
  JAX_ATTN_DEVICE void describe(Task& task, int index) const {
    const int sharers = problem_.bias.shape.sharers;
    const int groups = Tiles::groups_per_bias_entry(problem_.bias.shape);
    const WorkItem item = params_.work.schedule[index];
    const int first = item.batch % groups * Tiles::kEntries;
    task.live_entries = lesser(sharers - first, int{Tiles::kEntries});
#pragma unroll 1
    for (int i = 0; i < Tiles::kEntries; ++i) {
      const int batch = item.batch / groups * sharers + lesser(first + i, sharers - 1);
      task.entries[i] = params_.work.template task<false>(problem_, Tiles::shape(),
                                                          {batch, item.head, item.tile});
      shared_.keys[i].prefetch(params_.keys, key_corner(task.entries[i]));
    }
  }

  JAX_ATTN_DEVICE Corner key_corner(const gpu::Task& task) const {
    return {task.sequence.key_entry, problem_.key_head(task.head), task.first_row};
  }

  JAX_ATTN_DEVICE void load_keys(const Task& task) {
    shared_.key_pipeline.acquire(item_);
#pragma unroll 1
    for (int i = 0; i < Tiles::kEntries; ++i) {
      shared_.keys[i].load(params_.keys, key_corner(task.entries[i]),
                           shared_.key_pipeline.publish_copies(item_, sizeof shared_.keys[i]));
    }
  }

  JAX_ATTN_DEVICE void load_queries(const Task& task, int head, int query) {
    const auto& scratch = params_.scratch;
    const int stage = shared_.query_pipeline.stage(step_);
    shared_.query_pipeline.acquire_after_loads(step_);
#pragma unroll 1
    for (int i = 0; i < Tiles::kEntries; ++i) {
      const Sequence& sequence = task.entries[i].sequence;
      const StatisticsCopy copy(shared_.statistics[stage][i],
                                scratch.statistics + scratch.statistics_groups.first_of_queries(
                                                         problem_, sequence, 0, head),
                                query);
      auto& tiles = shared_.queries[stage][i];
      ptx::Mbarrier& barrier =
          shared_.query_pipeline.publish_copies(step_, sizeof tiles + copy.bytes());
      tiles.load(params_.queries, {sequence.batch, head, query}, barrier);
      copy.start(barrier);
    }
    ++step_;
  }

  JAX_ATTN_DEVICE void load_bias(const gpu::Task& task, int head, int query, int half) {
    const uint32_t number = (step_ - 1) * Storage::kHalves + half;
    auto& tile = shared_.bias[shared_.bias_pipeline.stage(number)];
    shared_.bias_pipeline.acquire_after_loads(number);
    tile.load(params_.bias, {int(problem_.bias.shape.plane(task.sequence.batch, head)), 0, query},
              shared_.bias_pipeline.publish_copies(number, sizeof tile),
              task.first_row + half * kWarpgroupRows);
  }

  const SharedBiasParams<Tiles>& params_;
  const Problem& problem_;
  Storage& shared_;
  uint32_t item_ = 0;
  uint32_t step_ = 0;
};

}  // namespace jax_attn::sm90
