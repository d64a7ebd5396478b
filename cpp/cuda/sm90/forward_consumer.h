// A warpgroup of a forward block: 64 queries against a stream of key tiles.
#pragma once

#include <cstdint>

#include "cuda/sm90/forward_operations.h"
#include "cuda/sm90/turns.h"
#include "cuda/warp/forward_result.h"
#include "cuda/warp/online_softmax.h"

namespace jax_attn::sm90 {

// The loops over items end on a wait for products, needed or not. It shows ptxas that the warp has
// converged after the stores' branches. Otherwise no descriptor stays in uniform registers, which
// costs 7%.
template <class Element, class Tiles>
class ForwardConsumer {
 public:
  using Storage = ForwardStorage<Element, Tiles>;

  JAX_ATTN_DEVICE ForwardConsumer(const ForwardParams& params, Storage& shared, int consumer)
      : params_(params),
        queue_(shared.queue),
        operations_(params.problem, shared, consumer),
        turns_(consumer) {}

  JAX_ATTN_DEVICE void run() {
    while (queue_.has(item_)) {
      if (has_keys(item_)) {
        attend_while_items_have_keys();
      } else {
        softmax_ = Softmax();
        out_.clear();
      }
      finish_item([] {});
      finish_products<0>();
    }
  }

 private:
  using Operations = ForwardOperations<Element, Tiles>;
  using Features = typename Tiles::Features;
  using Scores = typename Operations::Scores;
  using Softmax = warp::OnlineSoftmax<Element, Scores, Features::may_have(gpu::kBias)>;

  // An item's last product shares a turn with the next one's first, and its result is stored beside
  // that. Only the last item of such a run is left to be finished.
  JAX_ATTN_DEVICE void attend_while_items_have_keys() {
    Scores scores;
    take_first_turn();
    operations_.start_scores(scores);
    turns_.pass();
    finish_products<0>(scores);
#pragma unroll 1
    for (;;) {
      attend(scores);
      if (!queue_.has(item_ + 1) || !has_keys(item_ + 1)) break;
      take_first_turn();
      operations_.start_values(out_, weights_);
      operations_.start_scores(scores);
      turns_.pass();
      finish_item([&] { operations_.template finish_values<1>(out_); });
      finish_products<0>(scores);
    }
    operations_.start_values(out_, weights_);
    operations_.template finish_values<0>(out_);
  }

  JAX_ATTN_DEVICE void take_first_turn() {
    operations_.await_queries();
    operations_.await_keys();
    turns_.take();
  }

  // From an item's first scores to its last weights. In its turn a warpgroup starts two products:
  // this tile's scores, and the previous tile's weights times its values. Its softmax then runs
  // beside the products of the others.
  JAX_ATTN_DEVICE void attend(Scores& first_scores) {
    const int steps = ptx::uniform(plan().steps);
    softmax_ = Softmax(operations_.begin(plan()));
    warp::ElementBits kept =
        operations_.template finish_scores<0>(first_scores, plan(), operations_.step(), steps == 1);
    softmax_.absorb_first(first_scores, weights_);
    drop_weights(kept);
    out_.clear();

    // At this size a softmax only just fits beside the other consumer's turn. So the next keys are
    // awaited beside the products, and ptxas begins the exponentials there too: 6% in all.
    constexpr bool kAwaitsEarly = Tiles::kValueSize == 128;
    if (kAwaitsEarly && steps > 1) operations_.await_keys();
    typename Softmax::template EarlierOutput<typename Operations::Out> earlier;
    using RunEnd = typename Softmax::RunEnd;
    uint32_t left = steps - 1;
#pragma unroll 1
    while (left > 0) {
#pragma unroll 1
      do {
        Scores scores;
        if (!kAwaitsEarly) operations_.await_keys();
        const gpu::Step step = operations_.step();
        turns_.take();
        operations_.start_scores(scores);
        operations_.start_values(out_, weights_);
        turns_.pass();
        kept = operations_.template finish_scores<1>(scores, plan(), step, left == 1);
        if (kAwaitsEarly && left > 1) operations_.await_keys();
        operations_.template finish_values<0>(out_);
        softmax_.absorb(scores, weights_, out_);
        drop_weights(kept);
      } while (RunEnd::goes_on(--left));
      if (const RunEnd end{left, ptx::uniform(plan().steps) - 1u}) [[unlikely]]
        softmax_.end_run(end, out_, earlier);
    }
  }

  template <class AwaitOutput>
  JAX_ATTN_DEVICE void finish_item(AwaitOutput await_output) {
    const Problem& problem = params_.problem;
    if constexpr (Tiles::kSplitsTail) await_output();
    if (Tiles::kSplitsTail && ptx::uniform(plan().is_part())) {
      warp::store_part(problem, params_.partials, plan(), operations_.first_in_tile(), softmax_,
                       out_);
    } else {
      const warp::ForwardResult<Element> result(problem, params_.buffers, plan(),
                                                plan().first_row + operations_.first_in_tile(),
                                                softmax_);
      if constexpr (!Tiles::kSplitsTail) await_output();
      result.store_output(out_);
    }
    queue_.pop(item_++);
  }

  JAX_ATTN_DEVICE void drop_weights(warp::ElementBits kept) {
    if (Features::has(params_.problem, gpu::kDropout)) weights_.keep_only(kept);
  }

  JAX_ATTN_DEVICE const gpu::Plan& plan() const { return queue_[item_]; }
  JAX_ATTN_DEVICE bool has_keys(uint32_t item) const {
    return ptx::uniform(queue_[item].steps) > 0;
  }

  const ForwardParams& params_;
  WorkQueue& queue_;
  Operations operations_;
  const Turns<Storage::kConsumers> turns_;
  uint32_t item_ = 0;

  Softmax softmax_;
  typename Operations::Weights weights_;
  typename Operations::Out out_;
};

}  // namespace jax_attn::sm90
