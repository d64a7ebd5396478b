// The Hopper forward kernel, after FlashAttention-3. Each consumer warpgroup holds 64 queries, and
// the producer streams tiles of keys and values past them.
#pragma once

#include "cuda/device/scores/hook.h"
#include "cuda/device/sm90/forward/producer.h"
#include "cuda/device/sm90/matmul.h"
#include "cuda/device/sm90/ping_pong.h"
#include "cuda/device/sm90/specialised_block.h"
#include "cuda/device/warp/forward_result.h"
#include "cuda/device/warp/online_softmax.h"

#include <cstdint>
#include <type_traits>

namespace jax_attn::sm90 {

// A consumer's two products, on the tiles that stream through shared memory.
template <class Element, class Tiles, class StorageT>
class ForwardProducts {
 public:
  using Storage = StorageT;
  using Features = typename Tiles::Features;
  using Scores = Accumulator<Tiles::kStreamed>;
  using Weights = Operand<Element, Tiles::kStreamed>;
  using Out = Accumulator<Tiles::kValueSize>;
  using Softmax = warp::SoftmaxFor<Element, Scores, Features>;

  JAX_ATTN_DEVICE ForwardProducts(Storage& shared, int consumer)
      : shared_(shared), consumer_(consumer) {}

  JAX_ATTN_DEVICE void await_keys() const { shared_.key_pipeline.wait(key_item_); }

  JAX_ATTN_DEVICE void start_values(Out& out, Weights& weights) {
    const auto values = operand(shared_.value[shared_.value_pipeline.stage(value_item_)].columns());
    shared_.value_pipeline.wait(value_item_);
    start_product<Into::kAccumulate, Tiles::kStreamed>(out, weights, values);
  }

  template <int kStillRunning>
  JAX_ATTN_DEVICE void finish_values(Out& out) {
    finish_products<kStillRunning>(out);
    release_values();
  }

 protected:
  // For a consumer without rows, which only passes on its turns and the tiles.
  JAX_ATTN_DEVICE void pass_on(int steps, const PingPong<Storage::kConsumers>& ping_pong) {
#pragma unroll 1
    for (int left = steps; left > 0; --left) {
      await_keys();
      release_keys();
      ping_pong.wait();
      ping_pong.signal();
      shared_.value_pipeline.wait(value_item_);
      release_values();
    }
  }

  // `query_tile()` is asked only if the queries are not in registers.
  template <class QueryTile>
  JAX_ATTN_DEVICE void multiply_keys(Scores& scores, QueryTile query_tile) {
    const auto keys = operand(shared_.key[key_stage()].rows());
    if constexpr (Tiles::kQueryInRegisters) {
      start_product<Into::kOverwrite, Tiles::kHeadSize>(scores, query_, keys);
    } else {
      const auto queries = operand(query_tile()->rows());
      start_product<Into::kOverwrite, Tiles::kHeadSize>(
          scores, Tiles::kHeadSize > 192 ? queries.unhoisted() : queries, keys);
    }
  }

  JAX_ATTN_DEVICE void release_keys() { release(shared_.key_pipeline, key_item_++); }
  JAX_ATTN_DEVICE void release_values() { release(shared_.value_pipeline, value_item_++); }
  JAX_ATTN_DEVICE int key_stage() const { return shared_.key_pipeline.stage(key_item_); }

  // Of this consumer, and of this warp.
  JAX_ATTN_DEVICE int first_row() const { return ConsumerShare<Tiles>(consumer_).rows; }
  JAX_ATTN_DEVICE int first_in_tile() const { return first_row() + warp_first_row(); }

  Storage& shared_;
  const int consumer_;
  uint32_t key_item_ = 0;
  uint32_t value_item_ = 0;
  OnlyIf<Tiles::kQueryInRegisters, Operand<Element, Tiles::kHeadSize>> query_;

 private:
  JAX_ATTN_DEVICE static void release(Pipeline<Tiles::kStages>& pipeline, uint32_t item) {
    kIsPaired<Tiles> ? pipeline.template release_in_cluster<2>(item) : pipeline.release(item);
  }

  template <class Side>
  JAX_ATTN_DEVICE static Side operand(Side side) {
    return kIsPaired<Tiles> ? side.in_cluster() : side;
  }
};

// What else the main loop asks for: a task's queries, the logits of its scores, and its result. The
// serving kernel has operations of its own for these.
template <class Element, class Tiles>
class ForwardOperations : public ForwardProducts<Element, Tiles, ForwardStorage<Element, Tiles>> {
  using Products = typename ForwardOperations::ForwardProducts;
  using Products::consumer_, Products::first_in_tile, Products::first_row, Products::key_stage,
      Products::shared_;

 public:
  using typename Products::Features, typename Products::Out, typename Products::Scores,
      typename Products::Softmax, typename Products::Storage, typename Products::Weights;
  using Params = ForwardParams;
  using BetweenTasks = Absent;
  static constexpr bool kHasLongTasks = true;  // see warp/long_sum.h

  JAX_ATTN_DEVICE ForwardOperations(const Params& params, Storage& shared, int consumer)
      : Products(shared, consumer), params_(params), problem_(params.problem) {}

  // Whether this consumer has anything to multiply. In a ragged tile, all its rows may lie before
  // the sequence.
  JAX_ATTN_DEVICE bool attends(const gpu::Task& task) const {
    return ptx::uniform(task.steps > 0 && task.first_row + first_row() + kWarpgroupRows > 0);
  }

  // What it does otherwise. A task without steps brings no queries.
  JAX_ATTN_DEVICE void sit_out(const gpu::Task& task,
                               const PingPong<Storage::kConsumers>& ping_pong) {
    const int steps = ptx::uniform(task.steps);
    if (steps == 0) return;
    query_pipeline().wait(query_item_);
    query_pipeline().release(query_item_++);
    this->pass_on(steps, ping_pong);
  }

  // Comes before a task's first `finish_scores`. Returns what turns its results into logits.
  JAX_ATTN_DEVICE float begin(const gpu::Task& task) {
    scale_ = task.scale;
    const auto remaining = warp::remaining_scale<Features>(problem_, scale_);
    const Interval rows = Interval::of_size(task.first_row + first_row(), kWarpgroupRows);
    unmasked_ = warp::unmasked_keys(task.sequence.visibility, rows, remaining);
    return remaining.magnitude;
  }

  JAX_ATTN_DEVICE void await_queries(const gpu::Task&) {
    query_pipeline().wait(query_item_);
    if constexpr (Tiles::kQueryInRegisters) {
      load(this->query_, query_tile(), 0);
      query_pipeline().release(query_item_++);
    }
  }

  // Of the keys that were awaited last.
  JAX_ATTN_DEVICE gpu::Step step() const { return ptx::load_shared(&shared_.steps[key_stage()]); }

  JAX_ATTN_DEVICE void start_scores(Scores& scores) {
    this->multiply_keys(scores, [&] { return &query_tile(); });
  }

  // Runs the score hook and masks them, all beside the warpgroup's own products. Returns what
  // dropout keeps.
  template <int kStillRunning>
  JAX_ATTN_DEVICE warp::ElementBits finish_scores(Scores& scores, const gpu::Task& task,
                                                  gpu::Step step, bool is_last) {
    const int first_key = ptx::uniform(step.first);
    const bool is_partial = Tiles::kMayHaveMap && Features::is_partial(ptx::uniform(step.partial));
    const bool needs_mask =
        is_partial || !unmasked_.contains(Interval::of_size(first_key, Tiles::kStreamed));
    const auto tile = [&] {
      return ScoreTile{problem_, task.sequence, task.head, task.first_row + first_in_tile(),
                       first_key};
    };
    // What takes loads is worked out first. The band alone is left to the branch that applies it.
    warp::ElementBits visible;
    if (Tiles::kMayHaveMap && needs_mask) visible = tile().template visible<Features>(is_partial);
    const warp::ElementBits kept = tile().template kept<Features>();

    StagedBias bias;
    const auto add_bias = [&](Scores& own, float factor) {
      if constexpr (Tiles::kStagesBias) {
        warp::add_bias(own, bias, factor);
      } else {
        warp::add_bias(own, tile(), factor);
      }
    };
    const auto hook_tile = warp::hook_tile<Features>(problem_, tile, add_bias);

    bias = finish_product_and_release<kStillRunning>(scores, is_last);
    ScoreHook<Features>::score(hook_tile, scores, scale_);
    if (needs_mask) {
      warp::hide_scores<Features>(problem_, scores, Tiles::kMayHaveMap ? visible : tile().in_band(),
                                  scale_);
    }
    return kept;
  }

  JAX_ATTN_DEVICE void drop_weights(Weights& weights, warp::ElementBits kept) const {
    if (Features::has_dropout(problem_)) weights.keep_only(kept);
  }

  template <class AwaitOutput>
  JAX_ATTN_DEVICE void store(const gpu::Task& task, const Softmax& softmax, Out& out, BetweenTasks&,
                             AwaitOutput await_output) const {
    if constexpr (Tiles::kSplitsTail) await_output();
    if (Tiles::kSplitsTail && ptx::uniform(task.is_part())) {
      warp::store_part(problem_, params_.partials, task, first_in_tile(), softmax, out);
    } else {
      const warp::ForwardResult<Element> result(problem_, params_.buffers, with_own_head(task),
                                                task.first_row + first_in_tile(), softmax);
      if constexpr (!Tiles::kSplitsTail) await_output();
      result.store_output(out);
    }
  }

 private:
  using ScoreTile = warp::ScoreTile<Scores, Side::kQueries>;
  using StagedBias = OnlyIf<Tiles::kStagesBias, Operand<Element, Tiles::kStreamed>>;

  // Without features, only a result depends on the head.
  static_assert(Tiles::kBlockHeads == 1 || std::is_same_v<Features, Plain>);
  JAX_ATTN_DEVICE decltype(auto) with_own_head(const gpu::Task& task) const {
    if constexpr (Tiles::kBlockHeads == 1) {
      return task;  // which stays in shared memory
    } else {
      gpu::Task own = task;
      own.head += ConsumerShare<Tiles>(consumer_).heads;
      return own;
    }
  }

  // Returns the bias, if that came with the keys.
  template <int kStillRunning>
  JAX_ATTN_DEVICE StagedBias finish_product_and_release(Scores& scores, bool is_last) {
    StagedBias bias;
    // With three consumers, a thread has no registers for the bias while the product still runs.
    constexpr bool kLoadsFirst = Tiles::kStagesBias && Storage::kConsumers == 2;
    if constexpr (!kLoadsFirst) finish_products<kStillRunning>(scores);
    if constexpr (Tiles::kStagesBias) load(bias, shared_.bias[key_stage()], first_row());
    if constexpr (kLoadsFirst) finish_products<kStillRunning>(scores);
    this->release_keys();
    if constexpr (!Tiles::kQueryInRegisters) {
      query_pipeline().release_if(is_last, query_item_);
      query_item_ += is_last;
    }
    return bias;
  }

  JAX_ATTN_DEVICE auto& query_pipeline() const { return shared_.query_pipelines[consumer_]; }
  JAX_ATTN_DEVICE const auto& query_tile() const {
    return shared_.query[consumer_][query_pipeline().stage(query_item_)];
  }

  const Params& params_;
  const Problem& problem_;
  float scale_;
  Interval unmasked_;  // the keys that need no mask in the present task
  uint32_t query_item_ = 0;
};

// The main loop, which puts those operations in order.
//
// The loops over items end on a wait for products, needed or not. It shows ptxas that the warp has
// converged after the stores' branches. Otherwise no descriptor stays in uniform registers, which
// costs 7%.
template <class Operations>
class ForwardConsumer {
 public:
  using Storage = typename Operations::Storage;

  JAX_ATTN_DEVICE ForwardConsumer(const typename Operations::Params& params, Storage& shared,
                                  int consumer)
      : queue_(shared.queue), operations_(params, shared, consumer), ping_pong_(consumer) {}

  JAX_ATTN_DEVICE void run() {
    BetweenTasks kept;
    while (queue_.has(item_)) {
      if (attends(item_)) {
        attend_while_items_have_keys(kept);
      } else {
        operations_.sit_out(task(), ping_pong_);
        softmax_ = Softmax();
        out_.clear();
      }
      finish_item(kept, [] {});
      finish_products<0>();
    }
  }

 private:
  using Scores = typename Operations::Scores;
  using Out = typename Operations::Out;
  using Softmax = typename Operations::Softmax;
  using BetweenTasks = typename Operations::BetweenTasks;

  // An item's last product shares a turn with the next one's first, and its result is stored beside
  // that. Only the last item of such a run is left to be finished.
  JAX_ATTN_DEVICE void attend_while_items_have_keys(BetweenTasks& kept) {
    Scores scores;
    take_first_turn(item_);
    operations_.start_scores(scores);
    ping_pong_.signal();
    finish_products<0>(scores);
#pragma unroll 1
    for (;;) {
      attend(scores);
      if (!queue_.has(item_ + 1) || !attends(item_ + 1)) break;
      take_first_turn(item_ + 1);
      operations_.start_values(out_, weights_);
      operations_.start_scores(scores);
      ping_pong_.signal();
      finish_item(kept, [&] { operations_.template finish_values<1>(out_); });
      finish_products<0>(scores);
    }
    operations_.start_values(out_, weights_);
    operations_.template finish_values<0>(out_);
  }

  JAX_ATTN_DEVICE void take_first_turn(uint32_t item) {
    operations_.await_queries(queue_[item]);
    operations_.await_keys();
    ping_pong_.wait();
  }

  // From an item's first scores to its last weights. In its turn a warpgroup starts two products:
  // this tile's scores, and the previous tile's weights times its values. Its softmax then runs
  // beside the products of the others.
  JAX_ATTN_DEVICE void attend(Scores& first_scores) {
    const int steps = ptx::uniform(task().steps);
    softmax_ = Softmax(operations_.begin(task()));
    warp::ElementBits kept =
        operations_.template finish_scores<0>(first_scores, task(), operations_.step(), steps == 1);
    softmax_.absorb_first(first_scores, weights_);
    operations_.drop_weights(weights_, kept);
    out_.clear();

    // At this size a softmax only just fits beside the other consumer's turn. So the next keys are
    // awaited beside the products, and ptxas begins the exponentials there too: 6% in all.
    constexpr bool kAwaitsEarly = Out::kColumns == 128;
    if (kAwaitsEarly && steps > 1) operations_.await_keys();
    typename Softmax::template EarlierOutput<Out> earlier;
    using RunEnd = typename Softmax::RunEnd;
    uint32_t left = steps - 1;
#pragma unroll 1
    while (left > 0) {
#pragma unroll 1
      do {
        Scores scores;
        if (!kAwaitsEarly) operations_.await_keys();
        const gpu::Step step = operations_.step();
        ping_pong_.wait();
        operations_.start_scores(scores);
        operations_.start_values(out_, weights_);
        ping_pong_.signal();
        kept = operations_.template finish_scores<1>(scores, task(), step, left == 1);
        if (kAwaitsEarly && left > 1) operations_.await_keys();
        operations_.template finish_values<0>(out_);
        softmax_.absorb(scores, weights_, out_);
        operations_.drop_weights(weights_, kept);
      } while (Operations::kHasLongTasks ? RunEnd::goes_on(--left) : --left > 0);
      if constexpr (Operations::kHasLongTasks) {
        if (const RunEnd end{left, ptx::uniform(task().steps) - 1u}) [[unlikely]]
          softmax_.end_run(end, out_, earlier);
      }
    }
  }

  template <class AwaitOutput>
  JAX_ATTN_DEVICE void finish_item(BetweenTasks& kept, AwaitOutput await_output) {
    operations_.store(task(), softmax_, out_, kept, await_output);
    queue_.pop(item_++);
  }

  JAX_ATTN_DEVICE const auto& task() const { return queue_[item_]; }
  JAX_ATTN_DEVICE bool attends(uint32_t item) const { return operations_.attends(queue_[item]); }

  decltype(Storage::queue)& queue_;
  Operations operations_;
  const PingPong<Storage::kConsumers> ping_pong_;
  uint32_t item_ = 0;

  Softmax softmax_;
  typename Operations::Weights weights_;
  Out out_;
};

template <class Element, class Tiles>
JAX_ATTN_DEVICE void run_kernel(Forward<Element, Tiles>, const ForwardParams& params) {
  run_specialised_block<ForwardRoles<Tiles>, ForwardProducer<Element, Tiles>,
                        ForwardConsumer<ForwardOperations<Element, Tiles>>>(params);
}

}  // namespace jax_attn::sm90
