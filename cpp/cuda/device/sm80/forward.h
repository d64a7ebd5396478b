// The portable forward kernel: FlashAttention-2 on mma.sync and cp.async.
#pragma once

#include "cuda/device/scores/hook.h"
#include "cuda/device/sm80/block.h"
#include "cuda/device/sm80/staged_bias.h"
#include "cuda/device/warp/forward_result.h"
#include "cuda/device/warp/online_softmax.h"

namespace jax_attn::sm80 {

template <class Tiles>
struct ForwardStorage {
  using Element = typename Tiles::Element;
  using Scores = typename Tiles::Scores;

  SharedTile<Element, Tiles::kHeld, Tiles::kHeadSize> query;
  SharedTile<Element, Tiles::kStreamed, Tiles::kHeadSize, Scores::kRun> key[Tiles::kStages];
  SharedTile<Element, Tiles::kStreamed, Tiles::kValueSize, Scores::kRun> value[Tiles::kStages];
  OnlyIf<Tiles::kStagesBias, StagedBias<Tiles>[Tiles::kStages]> bias;
  gpu::Task task;
};

template <class Tiles>
class ForwardBlock {
  using Element = typename Tiles::Element;
  using Math = typename Tiles::Math;
  using Scores = typename Tiles::Scores;
  using Features = typename Tiles::Features;
  using Softmax = warp::SoftmaxFor<Element, Scores, Features>;
  using Out = WeightedSum<Element, Tiles::kValueSize>;
  static constexpr int kFragments = Tiles::kFragments;

 public:
  using Storage = ForwardStorage<Tiles>;

  JAX_ATTN_DEVICE ForwardBlock(const ForwardParams& params, Storage& shared)
      : params_(params),
        shared_(shared),
        task_(shared.task),
        rows_(params.problem, task_),
        raw_scale_(task_.scale),
        scale_(warp::remaining_scale<Features>(params.problem, task_.scale)) {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) softmax_[i] = Softmax(scale_.magnitude);
    clear(out_);
  }

  JAX_ATTN_DEVICE void run() {
    if (task_.steps > 0) attend();
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      if (Tiles::kSplitsTail && task_.is_part()) {
        warp::store_part(params_.problem, params_.partials, task_, rows_.first_in_tile(i),
                         softmax_[i], out_[i]);
      } else {
        warp::ForwardResult<Element>(params_.problem, params_.buffers, task_, rows_.first(i),
                                     softmax_[i])
            .store_output(out_[i]);
      }
    }
  }

 private:
  JAX_ATTN_DEVICE void attend() {
    const Problem& problem = params_.problem;
    const ForwardBuffers& buffers = params_.buffers;
    const Sequence& sequence = task_.sequence;
    const int key_head = problem.key_head(task_.head);
    const auto queries = input_rows<Element>(buffers.query, problem.query_layout(), sequence,
                                             Side::kQueries, task_.head);
    start_held_load<Tiles::kThreads>(shared_.query, queries, task_.first_row);

    const LoaderOf<decltype(shared_.key), Tiles::kThreads> keys(
        input_rows<Element>(buffers.key, problem.key_layout(), sequence, Side::kKeys, key_head));
    const LoaderOf<decltype(shared_.value), Tiles::kThreads> values(input_rows<Element>(
        buffers.value, problem.value_layout(), sequence, Side::kKeys, key_head));
    const auto bias = bias_loader<Tiles>(problem, task_, task_.head);
    typename Softmax::template EarlierOutput<Out> earlier[kFragments];
    auto end = Softmax::RunEnd::before(task_.steps);
    for_each_step<Tiles>(
        params_.work, task_, task_.head,
        [&](gpu::Step step, int stage, auto is_ragged) {
          constexpr bool kRagged = decltype(is_ragged)::value;
          keys.template start<kRagged>(shared_.key[stage], step.first);
          values.template start<kRagged>(shared_.value[stage], step.first);
          if constexpr (Tiles::kStagesBias) bias.template start<kRagged>(shared_.bias[stage], step);
        },
        [&](gpu::Step step, int stage, bool is_first) {
          if (!rows_.see_nothing_of(step)) absorb(step, stage, is_first);
          if (end.after_step()) [[unlikely]] {
#pragma unroll
            for (int i = 0; i < kFragments; ++i) softmax_[i].end_run(end, out_[i], earlier[i]);
          }
        });
  }

  JAX_ATTN_DEVICE void absorb(gpu::Step step, int stage, bool is_first) {
    Scores scores[kFragments];
    clear(scores);
    add_scores<Math>(scores, shared_.query, rows_.first_in_tile(), shared_.key[stage]);

    const Problem& problem = params_.problem;
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      const auto place = [&] { return rows_.tile(i, task_.head, step); };
      const auto add_bias = [&](Scores& own, float factor) {
        if constexpr (Tiles::kStagesBias) {
          shared_.bias[stage].add_to(own, rows_.first_in_tile(i), factor);
        } else {
          warp::add_bias(own, place(), factor);
        }
      };
      ScoreHook<Features>::score(warp::hook_tile<Features>(problem, place, add_bias), scores[i],
                                 raw_scale_);
    }

    // Most steps take this one branch around all that is rare.
    const bool needs_mask = step.partial || !rows_.see_all_of(step) || scale_.sign != 1.0f;
    if (needs_mask || is_first) prepare(scores, step, needs_mask, is_first);

    typename Softmax::Weights weights[kFragments];
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      softmax_[i].absorb(scores[i], weights[i], out_[i]);
      if (Features::has_dropout(problem))
        weights[i].keep_only(rows_.tile(i, task_.head, step).template kept<Features>());
    }
    add_weighted_rows<Math>(out_, weights, shared_.value[stage]);
  }

  JAX_ATTN_DEVICE void prepare(Scores (&scores)[kFragments], gpu::Step step, bool needs_mask,
                               bool is_first) {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      if (needs_mask) {
        const warp::ElementBits visible =
            rows_.tile(i, task_.head, step).template visible<Features>(step.partial);
        warp::hide_scores<Features>(params_.problem, scores[i], visible, raw_scale_);
      }
      if (is_first) softmax_[i].start_at(scores[i]);
    }
  }

  const ForwardParams& params_;
  Storage& shared_;
  const gpu::Task& task_;
  const WarpRows<Tiles> rows_;
  const float raw_scale_;
  const LogitScale scale_;
  Softmax softmax_[kFragments];
  Out out_[kFragments];
};

template <class Tiles>
JAX_ATTN_DEVICE void run_kernel(Forward<Tiles>, const ForwardParams& params) {
  static_assert(Tiles::kStagesBias ||
                sizeof(ForwardStorage<Tiles>) == Forward<Tiles>::kSharedBytes);
  run_block<Tiles, ForwardBlock<Tiles>>(params);
}

}  // namespace jax_attn::sm80
