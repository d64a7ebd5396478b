// The Hopper backward pass for up to 128 keys. It needs no pass before or after it.
//
// A block holds the keys of one head and streams tiles of queries. A step has two halves:
//
//   by queries   a consumer has 64 queries and all keys    P, dS, and dQ = dS K, which is complete
//   by keys      a consumer has 64 keys and all queries    dV += P' dO,  dK += dS' Q
//
// Tiles are laid from the end of the live rows, so that TMA fills them with zeros and not padding.
#pragma once

#include <cstdint>

#include "cuda/device/few_keys/row_gradient.h"
#include "cuda/device/few_keys/steps.h"
#include "cuda/device/sm90/few_keys/config.h"
#include "cuda/device/sm90/matmul.h"
#include "cuda/device/sm90/side_tiles.h"
#include "cuda/device/sm90/specialised_block.h"

namespace jax_attn::sm90 {

// One step, as the producer tells the consumers of it.
struct FewKeysTask {
  Sequence sequence;
  int head;
  int first_query;
  int first_key;
  bool sees_any;  // or else its queries are not loaded, and their gradient is zero
  bool ends_item;

  JAX_ATTN_DEVICE static FewKeysTask of(const Problem& problem, few_keys::Step step) {
    const int batch = step.sequence;
    const Sequence sequence =
        problem.padded_sequence(batch, problem.lower_edge(batch), problem.upper_edge(batch));
    const Interval queries =
        Tiling{sequence.live(Side::kQueries), FewKeysTiles::kSize}.span(step.tile);
    return {sequence,
            step.head,
            queries.begin,
            sequence.live(Side::kKeys) - FewKeysTiles::kSize,
            !sequence.visibility.seen_by_any(queries).empty(),
            step.left == 0};
  }
};

template <class Element>
struct FewKeysStorage {
  using Rows = SideTiles<Element, FewKeysTiles::kSize, FewKeysTiles>;
  using Square = SharedTile<Element, FewKeysTiles::kSize, FewKeysTiles::kSize>;

  Rows keys[FewKeysTiles::kKeyStages];
  Rows queries[FewKeysTiles::kQueryStages];
  Square weights;  // with keys for rows
  Square d_scores;
  Pipeline<FewKeysTiles::kKeyStages> key_pipeline;
  Pipeline<FewKeysTiles::kQueryStages> query_pipeline;
  TaskQueue<FewKeysTask, 4> queue;

  JAX_ATTN_DEVICE void initialise() {
    key_pipeline.initialise(FewKeysRoles::kConsumerWarps);
    query_pipeline.initialise(FewKeysRoles::kConsumerWarps);
    queue.initialise(FewKeysRoles::kConsumerWarps);
  }
};

template <class Element>
class FewKeysProducer {
 public:
  using Storage = FewKeysStorage<Element>;

  JAX_ATTN_DEVICE FewKeysProducer(const FewKeysParams& params, Storage& shared)
      : params_(params), shared_(shared) {}

  JAX_ATTN_DEVICE void run() {
    const few_keys::BackwardParams& call = params_.call;
    uint32_t steps = 0, items = 0, tiles = 0;
    bool begins_item = true;
    for (auto step = few_keys::Step::first_of(call, ptx::block_index()); step.exists(call);
         step = step.next(call)) {
      const FewKeysTask& task = shared_.queue.push(steps++, FewKeysTask::of(call.problem, step));
      if (begins_item) {
        load(shared_.keys, shared_.key_pipeline, items++, params_.keys,
             {task.sequence.key_entry, call.problem.key_head(task.head), task.first_key});
      }
      if (task.sees_any) {
        load(shared_.queries, shared_.query_pipeline, tiles++, params_.queries,
             {task.sequence.batch, task.head, task.first_query});
      }
      begins_item = task.ends_item;
    }
    shared_.queue.close(steps);
  }

 private:
  template <int kStages>
  JAX_ATTN_DEVICE static void load(typename Storage::Rows (&stages)[kStages],
                                   Pipeline<kStages>& pipeline, uint32_t number,
                                   const SideMaps& maps, Corner corner) {
    pipeline.acquire(number);
    stages[pipeline.stage(number)].load(maps, corner,
                                        pipeline.publish_copies(number, sizeof stages[0]));
  }

  const FewKeysParams& params_;
  Storage& shared_;
};

template <class Element, int kKeys>
class FewKeysConsumer {
  static constexpr int kSize = FewKeysTiles::kSize, kHeadSize = FewKeysTiles::kHeadSize;

  // Nothing writes the rows of P and dS before this key, and nobody stores what comes of them.
  static constexpr int kFirstScored = kSize - kKeys;
  using Scores = Accumulator<kKeys>;
  using RoundedScores = Operand<Element, kKeys>;
  using Gradient = Accumulator<kHeadSize>;
  using ScoreTile = warp::ScoreTile<Scores, Side::kQueries>;
  using Softmax = few_keys::RowGradient<Element, Scores>;

 public:
  using Storage = FewKeysStorage<Element>;

  JAX_ATTN_DEVICE FewKeysConsumer(const FewKeysParams& params, Storage& shared, int consumer)
      : call_(params.call), shared_(shared), first_row_(consumer * kWarpgroupRows) {
    d_key_.clear(), d_value_.clear();
  }

  JAX_ATTN_DEVICE void run() {
    for (uint32_t step = 0; shared_.queue.has(step); ++step) {
      const FewKeysTask& task = shared_.queue[step];
      shared_.key_pipeline.wait(items_);
      take(task);
      if (ptx::uniform(task.ends_item)) finish_item(task);
      shared_.queue.pop(step);
    }
  }

 private:
  JAX_ATTN_DEVICE void take(const FewKeysTask& task) {
    const ScoreTile tile{call_.problem, task.sequence, task.head,
                         task.first_query + first_row_ + warp_first_row(),
                         task.first_key + kFirstScored};
    Softmax softmax(call_.buffers, tile);
    Gradient d_query;
    const auto store_own_rows = [&] {
      softmax.store_deltas();
      few_keys::store_query_gradient<Element>(call_, task.sequence, task.head, tile.first_row,
                                              d_query);
    };
    if (!ptx::uniform(task.sees_any)) return d_query.clear(), store_own_rows();

    const auto& keys = shared_.keys[shared_.key_pipeline.stage(ptx::uniform(items_))];
    const auto& queries = shared_.queries[shared_.query_pipeline.stage(ptx::uniform(tiles_))];
    shared_.query_pipeline.wait(tiles_);
    RoundedScores d_scores[2];
    differentiate(softmax, tile, keys, queries, d_scores);
    start_product<Into::kOverwrite, kKeys>(d_query, d_scores[0],
                                           keys.for_scores.columns(0, kFirstScored));
    start_product<Into::kAccumulate, kKeys>(d_query, d_scores[1],
                                            keys.for_scores.columns(0, kFirstScored));

    meet_other_consumer();  // which has then written its P and dS too
    start_product<Into::kAccumulate, kSize>(d_value_, shared_.weights.rows(first_row_).unhoisted(),
                                            queries.for_weights.columns());
    start_product<Into::kAccumulate, kSize>(d_key_, shared_.d_scores.rows(first_row_).unhoisted(),
                                            queries.for_scores.columns());
    finish_products<2>(d_query);
    store_own_rows();
    finish_products<0>(d_key_, d_value_);
    shared_.query_pipeline.release(tiles_++);
  }

  // Gives dS as two terms, and leaves P and dS in shared memory.
  JAX_ATTN_DEVICE void differentiate(Softmax& softmax, const ScoreTile& tile,
                                     const typename Storage::Rows& keys,
                                     const typename Storage::Rows& queries,
                                     RoundedScores (&terms)[2]) {
    const Problem& problem = call_.problem;
    const float scale = problem.scale(tile.sequence.batch);
    const warp::ElementBits visible =
        tile.template visible<few_keys::Features>(problem.has_pattern());
    const warp::ElementBits kept = tile.template kept<few_keys::Features>();
    Scores weights, d_scores;
    start_product<Into::kOverwrite, kHeadSize>(weights, queries.for_scores.rows(first_row_),
                                               keys.for_scores.rows(kFirstScored));
    finish_products<0>(weights);
    few_keys::make_logits(weights, tile, visible, scale);
    start_product<Into::kOverwrite, kHeadSize>(d_scores, queries.for_weights.rows(first_row_),
                                               keys.for_weights.rows(kFirstScored));
    softmax.normalise(weights, scale);
    finish_products<0>(d_scores);
    softmax.differentiate(weights, d_scores, visible, kept);

    RoundedScores rounded;
    rounded.round_from(weights);
    meet_other_consumer();  // which has then finished with the last step's P and dS
    store_transposed(rounded, shared_.weights, kFirstScored, first_row_);
    few_keys::split_in_two(d_scores, terms);
    store_transposed(terms[0], shared_.d_scores, kFirstScored, first_row_);
    ptx::fence_async_proxy();
  }

  // The sums are zeros after they have been stored, as the gradients of padded keys are.
  JAX_ATTN_DEVICE void finish_item(const FewKeysTask& task) {
    shared_.key_pipeline.release(items_++);
#pragma unroll 1
    for (int first = task.first_key; first < call_.problem.keys; first += kSize) {
      few_keys::store_key_gradients<Element>(
          call_, task.sequence, task.head, first + first_row_ + warp_first_row(), d_key_, d_value_);
    }
  }

  JAX_ATTN_DEVICE static void meet_other_consumer() {
    ptx::named_barrier_sync(1, FewKeysRoles::kConsumers * kWarpgroupThreads);
  }

  const few_keys::BackwardParams& call_;
  Storage& shared_;
  const int first_row_;  // of this consumer's queries, and of its keys, within their tiles
  uint32_t items_ = 0;
  uint32_t tiles_ = 0;
  Gradient d_key_;
  Gradient d_value_;
};

template <class Element, int kKeys>
JAX_ATTN_DEVICE void run_kernel(FewKeysBackward<Element, kKeys>, const FewKeysParams& params) {
  run_specialised_block<FewKeysRoles, FewKeysProducer<Element>, FewKeysConsumer<Element, kKeys>>(
      params);
}

}  // namespace jax_attn::sm90
