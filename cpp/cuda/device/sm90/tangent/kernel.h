// The Hopper kernel for core/tangent.h. Each consumer holds 64 queries with their tangents.
//
// There are six products for each exponential, so the tensor cores set the pace. The consumers
// keep them busy without taking turns, and each one's own products run beside parts of its
// arithmetic.
#pragma once

#include <cstdint>

#include "cuda/device/mma/config.h"
#include "cuda/device/scores/hook.h"
#include "cuda/device/scores/softmax_tangent.h"
#include "cuda/device/sm90/matmul.h"
#include "cuda/device/sm90/specialised_block.h"
#include "cuda/device/sm90/tangent/config.h"
#include "cuda/device/warp/long_sum.h"

namespace jax_attn::sm90 {

// The same rows of an input and of its tangent.
template <class Element, int kRows, int kColumns>
struct DualTile {
  SharedTile<Element, kRows, kColumns> primal;
  SharedTile<Element, kRows, kColumns> tangent;

  JAX_ATTN_DEVICE void load(const DualMap& map, Corner corner, ptx::Mbarrier& barrier) {
    primal.load(map.primal, corner, barrier);
    tangent.load(map.tangent, corner, barrier);
  }
};

template <class Element, class Tiles>
struct TangentStorage {
  using Streamed = DualTile<Element, Tiles::kStreamed, Tiles::kHeadSize>;

  DualTile<Element, Tiles::kHeld, Tiles::kHeadSize> query;
  Streamed key[Tiles::kStages];
  Streamed value[Tiles::kStages];
  gpu::Step steps[Tiles::kStages];

  Pipeline<1> query_pipeline;
  Pipeline<Tiles::kStages> key_pipeline;  // which brings the step too
  Pipeline<Tiles::kStages> value_pipeline;
  WorkQueue queue;

  JAX_ATTN_DEVICE void initialise() {
    constexpr int kWarps = TangentRoles::kConsumerWarps;
    query_pipeline.initialise(kWarps);
    key_pipeline.initialise(kWarps);
    value_pipeline.initialise(kWarps);
    queue.initialise(kWarps);
  }
};

template <class Element, class Tiles>
class TangentProducer {
 public:
  using Storage = TangentStorage<Element, Tiles>;

  JAX_ATTN_DEVICE TangentProducer(const TangentParams& params, Storage& shared)
      : params_(params), shared_(shared) {}

  JAX_ATTN_DEVICE void run() {
    shared_.queue.template fill<Tiles>(params_.problem, params_.work,
                                       [&](const gpu::Task& task) { load_tiles(task); });
  }

 private:
  // The keys stream from the diagonal backwards, so that a row's reference comes from near it.
  JAX_ATTN_DEVICE void load_tiles(const gpu::Task& task) {
    const Problem& problem = params_.problem;
    gpu::TileStream stream = params_.work.list.stream<true>(task, Tiles::shape(), task.head);
#pragma unroll 1
    for (int index = 0; index < task.steps; ++index, ++step_) {
      const gpu::Step step = stream.take_last();
      const Corner keys =
          corner_of(problem, task.sequence, Side::kKeys, problem.key_head(task.head), step.first);
      const int stage = shared_.key_pipeline.stage(step_);
      shared_.key_pipeline.acquire(step_);
      shared_.steps[stage] = step;
      load(shared_.key[stage], params_.key, keys, shared_.key_pipeline, step_);
      if (index == 0) {
        shared_.query_pipeline.acquire(item_);
        load(shared_.query, params_.query,
             corner_of(problem, task.sequence, Side::kQueries, task.head, task.first_row),
             shared_.query_pipeline, item_++);
      }
      shared_.value_pipeline.acquire(step_);
      load(shared_.value[stage], params_.value, keys, shared_.value_pipeline, step_);
    }
  }

  template <class Tile, class Stages>
  JAX_ATTN_DEVICE static void load(Tile& tile, const DualMap& map, Corner corner, Stages& pipeline,
                                   uint32_t number) {
    tile.load(map, corner, pipeline.publish_copies(number, sizeof tile));
  }

  const TangentParams& params_;
  Storage& shared_;
  uint32_t item_ = 0;
  uint32_t step_ = 0;
};

template <class Element, class Tiles>
class TangentConsumer {
  using Scores = Accumulator<Tiles::kStreamed>;
  using Out = Accumulator<Tiles::kValueSize>;
  using Softmax = warp::SoftmaxTangent<mma::Arithmetic<Element>, Scores>;
  using RunEnd = warp::RunEnd<Element, Tiles::kStreamed>;

 public:
  using Storage = TangentStorage<Element, Tiles>;

  JAX_ATTN_DEVICE TangentConsumer(const TangentParams& params, Storage& shared, int consumer)
      : params_(params), shared_(shared), first_row_(consumer * kWarpgroupRows) {}

  JAX_ATTN_DEVICE void run() {
    for (uint32_t item = 0; shared_.queue.has(item); ++item) {
      const gpu::Task& task = shared_.queue[item];
      Softmax softmax(params_.problem, params_.buffers, task, first_query(task));
      out_.clear(), d_out_.clear();
      if (const int steps = ptx::uniform(task.steps); steps > 0)
        main_loop(task, RunEnd::before(steps), softmax);
      softmax.finish(out_, d_out_);
      shared_.queue.pop(item);
    }
  }

 private:
  // Of this warp.
  JAX_ATTN_DEVICE int first_query(const gpu::Task& task) const {
    return task.first_row + first_row_ + warp_first_row();
  }

  JAX_ATTN_DEVICE void main_loop(const gpu::Task& task, RunEnd end, Softmax& softmax) {
    const Interval unmasked = warp::unmasked_keys(
        task.sequence.visibility, Interval::of_size(first_query(task), warp::kRows));
    warp::EarlierRuns<2 * Out::kSize> earlier;
    step_ = ptx::uniform(step_);
    shared_.query_pipeline.wait(item_);
#pragma unroll 1
    do {
      accumulate(task, unmasked, /*is_last=*/end.left == 1, softmax);
      if (end.after_step()) [[unlikely]] {
        earlier.prepare(end);
        earlier.collect(end, 0, d_out_);
        earlier.collect(end, Out::kSize, out_);
      }
    } while (end.left > 0);
    ++item_;
  }

  JAX_ATTN_DEVICE void accumulate(const gpu::Task& task, Interval unmasked, bool is_last,
                                  Softmax& softmax) {
    constexpr int kDepth = Tiles::kHeadSize;
    const int stage = shared_.key_pipeline.stage(step_);
    const auto &key = shared_.key[stage], &value = shared_.value[stage];
    const auto query = shared_.query.primal.rows(first_row_).unhoisted();
    const auto d_query = shared_.query.tangent.rows(first_row_).unhoisted();

    shared_.key_pipeline.wait(step_);
    const gpu::Step step = ptx::load_shared(&shared_.steps[stage]);
    Scores scores, d_scores;
    start_product<Into::kOverwrite, kDepth>(scores, query, key.primal.rows());
    start_product<Into::kOverwrite, kDepth>(d_scores, d_query, key.primal.rows());
    start_product<Into::kAccumulate, kDepth>(d_scores, query, key.tangent.rows());

    const int first_key = ptx::uniform(step.first);
    const bool is_partial = ptx::uniform(step.partial);
    const bool needs_mask =
        is_partial || !unmasked.contains(Interval::of_size(first_key, Tiles::kStreamed));
    warp::ElementBits visible;
    if (needs_mask) {
      const warp::ScoreTile<Scores, Side::kQueries> tile{params_.problem, task.sequence, task.head,
                                                         first_query(task), first_key};
      visible = tile.template visible<typename Tiles::Features>(is_partial);
    }

    typename Softmax::Weights weights, terms;
    finish_products<2>(scores);
    softmax.exponentiate(scores);
    if (needs_mask) warp::keep_only(scores, visible, 0.0f);
    softmax.round(scores, weights);
    shared_.value_pipeline.wait(step_);
    start_product<Into::kAccumulate, Tiles::kStreamed>(d_out_, weights, value.tangent.columns());
    start_product<Into::kAccumulate, Tiles::kStreamed>(out_, weights, value.primal.columns());

    finish_products<2>(d_scores);
    shared_.key_pipeline.release(step_);
    shared_.query_pipeline.release_if(is_last, item_);
    if (needs_mask) warp::keep_only(d_scores, visible, 0.0f);
    softmax.weigh(scores, d_scores, terms);
    start_product<Into::kAccumulate, Tiles::kStreamed>(d_out_, terms, value.primal.columns());
    finish_products<0>(out_, d_out_);
    shared_.value_pipeline.release(step_++);
  }

  const TangentParams& params_;
  Storage& shared_;
  const int first_row_;  // of this warpgroup, within the tile
  uint32_t item_ = 0;
  uint32_t step_ = 0;
  Out out_;
  Out d_out_;
};

template <class Element, class Tiles>
JAX_ATTN_DEVICE void run_kernel(Tangent<Element, Tiles>, const TangentParams& params) {
  run_specialised_block<TangentRoles, TangentProducer<Element, Tiles>,
                        TangentConsumer<Element, Tiles>>(params);
}

}  // namespace jax_attn::sm90
