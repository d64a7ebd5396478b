// The Hopper backward kernel. Each consumer warpgroup has a held tile, and the other side streams
// past.
#pragma once

#include <cstdint>

#include "cuda/device/sm90/backward/centring.h"
#include "cuda/device/sm90/backward/operations.h"
#include "cuda/device/sm90/backward/producer.h"
#include "cuda/device/sm90/ping_pong.h"
#include "cuda/device/sm90/specialised_block.h"

namespace jax_attn::sm90 {

template <class Element, class Tiles>
class BackwardConsumer {
 public:
  using Storage = BackwardStorage<Element, Tiles>;

  JAX_ATTN_DEVICE BackwardConsumer(const BackwardParams<Tiles>& params, Storage& shared,
                                   int consumer)
      : params_(params), shared_(shared), consumer_(consumer), ping_pong_(consumer) {}

  JAX_ATTN_DEVICE void run() {
    for (uint32_t item = 0; shared_.queue.has(item); ++item) {
      const gpu::Task& task = shared_.queue[item];
      Operations operations(params_, shared_, task, consumer_,
                            shared_.held_pipeline.stage(held_item_));
      step_ = ptx::uniform(step_);  // which ptxas loses sight of in the stores' branches
      end_ = step_ + ptx::uniform(task.steps);
      const bool has_steps = step_ != end_;
      if (has_steps) {
        operations.load_row_values();
        if constexpr (!Tiles::kCentresKeys) shared_.held_pipeline.wait(held_item_);
        shared_.early_pipeline.wait(held_item_);
        if constexpr (Tiles::kOneSided) {
          one_sided_loop(operations);
        } else if constexpr (Tiles::kTakesWholeHeads) {
          finish_beside_stores(operations, main_loop(operations));
        } else {
          finish_query_gradient(operations, main_loop(operations));
        }
      }
      if (!Tiles::kTakesWholeHeads || !has_steps) operations.store_gradients();
      shared_.queue.pop(item);
    }
  }

 private:
  using Operations = BackwardOperations<Element, Tiles>;
  using Scores = typename Operations::Scores;
  using Contents = typename Operations::Contents;
  using RoundedScores = typename Operations::RoundedScores;
  using QueryPlace = typename Operations::QueryPlace;
  using FirstPart = QueryGradientPart<Tiles::kStreamed, Tiles::kHeadSize, 0>;
  using SecondPart = QueryGradientPart<Tiles::kStreamed, Tiles::kHeadSize, 1>;
  static constexpr bool kHasSecondPart = kQueryGradientParts<Tiles::kHeadSize> == 2;
  static constexpr bool kSharedRows = BackwardShape<Tiles>::kSharedRows;

  // Some or all of dQ trails by a step. Returns the place of the queries that still lack it.
  JAX_ATTN_DEVICE QueryPlace main_loop(Operations& operations) {
    typename Operations::EarlierRuns earlier;
    QueryPlace trailing = step<false>(operations, {});
    if constexpr (Tiles::kCentresKeys) shared_.held_pipeline.wait(held_item_);
#pragma unroll 1
    while (step_ != end_) {
#pragma unroll 1
      do {
        trailing = step<true>(operations, trailing);
      } while (Operations::RunEnd::goes_on(end_ - step_));
      operations.end_run(end_ - step_, earlier);
      step_ = ptx::uniform(step_);
    }
    if constexpr (!kSharedRows) ping_pong_.signal();
    return trailing;
  }

  JAX_ATTN_DEVICE void finish_query_gradient(Operations& operations, QueryPlace place) {
    if constexpr (!kSharedRows) {
      shared_.exchange.await(step_ - 1);
      add_last_part<FirstPart>(operations, place);
    }
    if constexpr (kHasSecondPart) add_last_part<SecondPart>(operations, place);
    shared_.held_pipeline.release(held_item_++);
  }

  // The same for whole heads, whose items are brief enough to gain from storing dK and dV
  // meanwhile.
  JAX_ATTN_DEVICE void finish_beside_stores(Operations& operations, QueryPlace place) {
    FirstPart part;
    operations.prepare_query_gradient(part, place);
    shared_.exchange.await(step_ - 1);
    operations.start_query_gradient(step_ - 1, part);
    operations.store_gradients();
    finish_products<0>();
    shared_.held_pipeline.release(held_item_++);
    operations.add_query_gradient(part, place);
  }

  template <class Part>
  JAX_ATTN_DEVICE void add_last_part(Operations& operations, QueryPlace place) {
    Part part;
    operations.start_query_gradient(step_ - 1, part);
    finish_products<0>();
    operations.add_query_gradient(part, place);
  }

  // Takes the place of the previous step's queries, and returns that of its own.
  template <bool kHasPrevious>
  JAX_ATTN_DEVICE QueryPlace step(Operations& operations, QueryPlace trailing) {
    if constexpr (kSharedRows) {
      return step_together<kHasPrevious>(operations, trailing);
    } else if constexpr (Tiles::kOneScoreTile) {
      return step_in_two_turns<kHasPrevious>(operations, trailing);
    } else {
      return step_in_one_turn<kHasPrevious>(operations, trailing);
    }
  }

  // Each warpgroup has keys of its own, and only dQ needs the other's dS, which a step later has
  // long been written. A turn is five products in a row: dQ of the previous step, dV and dK of this
  // one, and both score products of the next. The other
  // warpgroup is signalled before the last, as that takes time.
  template <bool kHasPrevious>
  JAX_ATTN_DEVICE QueryPlace step_in_one_turn(Operations& operations, QueryPlace trailing) {
    static_assert(!kHasSecondPart, "a turn has room for one part of dQ");
    Scores scores, d_weights;
    const Contents contents = operations.start_scores(step_, scores);
    if constexpr (kHasPrevious) ping_pong_.signal();
    operations.start_weight_gradient(step_, d_weights);

    RoundedScores weights, d_scores;
    operations.differentiate_softmax(step_, contents, scores, d_weights, weights, d_scores);
    release_after_last_weight_gradient();
    if constexpr (kHasPrevious) shared_.exchange.await(step_ - 1);
    operations.share(d_scores, shared_.d_scores[Exchange::buffer(step_)]);

    FirstPart d_query;
    // With these longer tiles ptxas would otherwise sink the rounding of P into the turn.
    if constexpr (Tiles::kHeadSize == 64) ptx::sync_warp();
    if constexpr (kHasPrevious) operations.prepare_query_gradient(d_query, trailing);
    ping_pong_.wait();
    if constexpr (kHasPrevious) operations.start_query_gradient(step_ - 1, d_query);
    operations.start_value_gradient(step_, weights);
    operations.start_held_gradient(step_, d_scores);
    ptx::fence_async_proxy();
#if __CUDACC_VER_MAJOR__ == 12
    ptx::sync_warp();  // or its ptxas crashes
#endif
    finish_products<2>();
    shared_.exchange.announce(step_);
    if constexpr (kHasPrevious) operations.add_query_gradient(d_query, trailing);
    operations.finish_gradients(step_++);
    return QueryPlace::of(contents);
  }

  // The same products where only one tile of scores fits. dP waits until P has been rounded, and
  // dK takes dS from shared memory, which leaves the registers to dQ.
  template <bool kHasPrevious>
  JAX_ATTN_DEVICE QueryPlace step_in_two_turns(Operations& operations, QueryPlace trailing) {
    Scores scores, d_weights;
    RoundedScores weights, d_scores;
    const Contents contents = operations.start_scores(step_, scores);
    if constexpr (kHasPrevious) ping_pong_.signal();
    const auto softmax = operations.template softmax<0, 1>(step_, contents, scores, d_weights);
    softmax.exponentiate(scores);
    weights.round_from(scores);

    ping_pong_.wait();
    operations.start_weight_gradient(step_, d_weights);
    operations.start_value_gradient(step_, weights);
    ping_pong_.signal();
    softmax.weigh(d_weights, weights);
    d_scores.round_from(d_weights);
    release_after_last_weight_gradient();
    auto& all_d_scores = shared_.d_scores[Exchange::buffer(step_)];
    if constexpr (kHasPrevious) shared_.exchange.await(step_ - 1);
    operations.share(d_scores, all_d_scores);
    ptx::fence_async_proxy();
    finish_products<0>();

    FirstPart first;
    SecondPart second;
    ping_pong_.wait();
    if constexpr (kHasPrevious) operations.start_query_gradient(step_ - 1, first);
    if constexpr (kHasPrevious) operations.start_query_gradient(step_ - 1, second);
    operations.start_held_gradient(step_, all_d_scores.columns(consumer_ * kWarpgroupRows));
    finish_products<2>();
    if constexpr (kHasPrevious) operations.add_query_gradient(first, trailing);
    finish_products<1>();
    shared_.exchange.announce(step_);
    if constexpr (kHasPrevious) operations.add_query_gradient(second, trailing);
    operations.finish_gradients(step_++);
    return QueryPlace::of(contents);
  }

  // Both warpgroups have the same keys, and all three gradients need the other's P or dS. L2 takes
  // most of a step for the additions to dQ, so its two parts are half a step apart.
  template <bool kHasPrevious>
  JAX_ATTN_DEVICE QueryPlace step_together(Operations& operations, QueryPlace trailing) {
    SecondPart second;
    Scores scores, d_weights;
    if constexpr (kHasPrevious) operations.start_query_gradient(step_ - 1, second);
    const Contents contents = operations.start_scores(step_, scores);
    operations.start_weight_gradient(step_, d_weights);
    finish_products<2>();
    if constexpr (kHasPrevious) operations.add_query_gradient(second, trailing);

    RoundedScores weights, d_scores;
    operations.differentiate_softmax(step_, contents, scores, d_weights, weights, d_scores);
    release_after_last_weight_gradient();
    auto& all_weights = shared_.weights[Exchange::buffer(step_)];
    auto& all_d_scores = shared_.d_scores[Exchange::buffer(step_)];
    operations.share(weights, all_weights);
    operations.share(d_scores, all_d_scores);
    ptx::fence_async_proxy();
    shared_.exchange.announce(step_);
    shared_.exchange.await(step_);

    FirstPart first;
    operations.start_query_gradient(step_, first);
    operations.start_value_gradient(step_, all_weights.columns());
    operations.start_held_gradient(step_, all_d_scores.columns());
    finish_products<2>();
    operations.add_query_gradient(first, QueryPlace::of(contents));
    operations.finish_gradients(step_++);
    return QueryPlace::of(contents);
  }

  // Only the held side's gradients, so the warpgroups exchange nothing. A turn is this step's
  // gradients and both score products of the next.
  JAX_ATTN_DEVICE void one_sided_loop(Operations& operations) {
    RoundedScores weights, d_scores;
    const auto start_gradients = [&] {
      ping_pong_.wait();
      if constexpr (Operations::kHoldsKeys) operations.start_value_gradient(step_, weights);
      operations.start_held_gradient(step_, d_scores);
    };

    Scores first_scores, first_d_weights;
    const Contents first = operations.start_scores(step_, first_scores);
    operations.start_weight_gradient(step_, first_d_weights);
    operations.differentiate_softmax(step_, first, first_scores, first_d_weights, weights,
                                     d_scores);
    typename Operations::EarlierRuns earlier;
#pragma unroll 1
    while (step_ + 1 != end_) {
#pragma unroll 1
      do {
        Scores scores, d_weights;
        start_gradients();
        const Contents contents = operations.start_scores(step_ + 1, scores);
        operations.template finish_gradients<1>(step_++);  // which frees the registers for dP
        operations.start_weight_gradient(step_, d_weights);
        ping_pong_.signal();
        operations.differentiate_softmax(step_, contents, scores, d_weights, weights, d_scores);
      } while (Operations::RunEnd::goes_on(end_ - step_ - 1));
      operations.end_run(end_ - step_ - 1, earlier);
    }
    release_after_last_weight_gradient();
    start_gradients();
    ping_pong_.signal();
    operations.finish_gradients(step_++);
    shared_.held_pipeline.release(held_item_++);
  }

  JAX_ATTN_DEVICE void release_after_last_weight_gradient() {
    shared_.early_pipeline.release_if(step_ + 1 == end_, held_item_);
  }

  const BackwardParams<Tiles>& params_;
  Storage& shared_;
  const int consumer_;
  const PingPong<BackwardRoles::kConsumers> ping_pong_;
  uint32_t held_item_ = 0;
  uint32_t step_ = 0;
  uint32_t end_;  // of the present item's steps
};

template <class Element, class Tiles>
JAX_ATTN_DEVICE void run_kernel(Backward<Element, Tiles>, const BackwardParams<Tiles>& params) {
  run_specialised_block<BackwardRoles, BackwardProducer<Element, Tiles>,
                        BackwardConsumer<Element, Tiles>, CentringWarp<Element, Tiles>>(params);
}

}  // namespace jax_attn::sm90
