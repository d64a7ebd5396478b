// The portable forward kernel, and its launch.
#include "cuda/passes/tail.h"
#include "cuda/sm80/attention.h"
#include "cuda/sm80/block.h"
#include "cuda/sm80/staged_bias.h"
#include "cuda/warp/forward_result.h"
#include "cuda/warp/logits.h"
#include "cuda/warp/online_softmax.h"

namespace jax_attn::sm80 {

struct ForwardParams {
  Problem problem;
  ForwardBuffers buffers;
  gpu::WorkList work;
  PartialResults partials;
};

template <class Tiles>
class ForwardBlock {
  using Element = typename Tiles::Element;
  using Math = typename Tiles::Math;
  using Scores = typename Tiles::Scores;
  using Features = typename Tiles::Features;
  using Softmax = warp::OnlineSoftmax<Element, Scores, Features::may_have(gpu::kBias)>;
  using Out = WeightedSum<Element, Tiles::kValueSize>;
  static constexpr int kFragments = Tiles::kFragments;

 public:
  struct Storage {
    SharedTile<Element, Tiles::kHeld, Tiles::kHeadSize> query;
    SharedTile<Element, Tiles::kStreamed, Tiles::kHeadSize, Scores::kRun> key[Tiles::kStages];
    SharedTile<Element, Tiles::kStreamed, Tiles::kValueSize, Scores::kRun> value[Tiles::kStages];
    OnlyIf<Tiles::kStagesBias, StagedBias<Tiles>[Tiles::kStages]> bias;
    gpu::Plan plan;
  };

  JAX_ATTN_DEVICE ForwardBlock(const ForwardParams& params, Storage& shared)
      : params_(params),
        shared_(shared),
        plan_(shared.plan),
        rows_(params.problem, plan_),
        raw_scale_(plan_.scale),
        scale_(LogitScale::from(warp::remaining_scale<Features>(params.problem, plan_.scale))) {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) softmax_[i] = Softmax(scale_.magnitude);
    clear(out_);
  }

  JAX_ATTN_DEVICE void run() {
    if (plan_.steps > 0) attend();
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      if (Tiles::kSplitsTail && plan_.is_part()) {
        warp::store_part(params_.problem, params_.partials, plan_, rows_.first_in_tile(i),
                         softmax_[i], out_[i]);
      } else {
        warp::ForwardResult<Element>(params_.problem, params_.buffers, plan_, rows_.first(i),
                                     softmax_[i])
            .store_output(out_[i]);
      }
    }
  }

 private:
  JAX_ATTN_DEVICE void attend() {
    const Problem& problem = params_.problem;
    const ForwardBuffers& buffers = params_.buffers;
    const Sequence& sequence = plan_.sequence;
    const int key_head = problem.key_head(plan_.head);
    const auto queries = input_rows<Element>(buffers.query, problem.query_layout(), sequence,
                                             Side::kQueries, plan_.head);
    start_held_load<Tiles::kThreads>(shared_.query, queries, plan_.first_row);

    const FeedOf<decltype(shared_.key), Tiles::kThreads> keys(
        input_rows<Element>(buffers.key, problem.key_layout(), sequence, Side::kKeys, key_head));
    const FeedOf<decltype(shared_.value), Tiles::kThreads> values(input_rows<Element>(
        buffers.value, problem.value_layout(), sequence, Side::kKeys, key_head));
    const auto bias = bias_feed<Tiles>(problem, plan_, plan_.head);
    typename Softmax::template EarlierOutput<Out> earlier[kFragments];
    auto end = Softmax::RunEnd::before(plan_.steps);
    for_each_step<Tiles>(
        params_.work, plan_, plan_.head,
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
      warp::apply_soft_cap<Features>(problem, scores[i], raw_scale_);
      warp::apply_bias<Features>(problem, scores[i], raw_scale_, [&](Scores& own, float factor) {
        if constexpr (Tiles::kStagesBias) {
          shared_.bias[stage].add_to(own, rows_.first_in_tile(i), factor);
        } else {
          warp::add_bias(own, rows_.tile(i, plan_.head, step), factor);
        }
      });
    }
    // Most steps take this one branch around all that is rare.
    const bool hides = step.partial || !rows_.see_all_of(step) || scale_.sign != 1.0f;
    if (hides || is_first) prepare(scores, step, hides, is_first);

    typename Softmax::Weights weights[kFragments];
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      softmax_[i].absorb(scores[i], weights[i], out_[i]);
      if (Features::has(problem, gpu::kDropout))
        weights[i].keep_only(rows_.tile(i, plan_.head, step).template kept<Features>());
    }
    add_weighted_rows<Math>(out_, weights, shared_.value[stage]);
  }

  JAX_ATTN_DEVICE void prepare(Scores (&scores)[kFragments], gpu::Step step, bool hides,
                               bool is_first) {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      if (hides) {
        const warp::ElementBits visible =
            rows_.tile(i, plan_.head, step).template visible<Features>(step.partial);
        warp::hide_scores<Features>(params_.problem, scores[i], visible, raw_scale_);
      }
      if (is_first) softmax_[i].start_at(scores[i]);
    }
  }

  const ForwardParams& params_;
  Storage& shared_;
  const gpu::Plan& plan_;
  const WarpRows<Tiles> rows_;
  const float raw_scale_;
  const LogitScale scale_;
  Softmax softmax_[kFragments];
  Out out_[kFragments];
};

template <class Tiles>
__global__ void __launch_bounds__(Tiles::kThreads, Tiles::kResidentBlocks)
    forward_kernel(const __grid_constant__ ForwardParams params) {
  run_block<Tiles, ForwardBlock<Tiles>>(params);
}

bool stages_bias(const Problem& problem) {
  return Tiles<Pass::kForward, Arithmetic<BFloat16>, gpu::Biased, kMaxStagedBiasHeadSize>::serves(
      problem);
}

void forward(const Problem& problem, const ForwardBuffers& buffers, cuda::LaunchContext context) {
  with_tiles<Pass::kForward>(problem, [&]<class Tiles>(Tiles) {
    ForwardParams params{problem, buffers, plan_work<Tiles>(problem, context)};
    if constexpr (Tiles::kSplitsTail) {
      const cuda::Device& device = context.device;
      const int fitting = device.resident_blocks(sizeof(typename ForwardBlock<Tiles>::Storage));
      const int workers = device.multiprocessors * lesser(Tiles::kResidentBlocks, fitting);
      params.partials =
          gpu::split_tail(params.work, problem, Tiles::shape(), workers, context.workspace);
    }
    cuda::launch("the sm80 forward kernel", forward_kernel<Tiles>,
                 grid_for<Tiles, ForwardBlock<Tiles>>(params.work), context.stream, params);
    cuda::merge_tail(params.work, problem, Tiles::shape(), buffers, params.partials,
                     context.stream);
  });
}

}  // namespace jax_attn::sm80
