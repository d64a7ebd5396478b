// The portable backward kernel, which gives the gradients of whichever side it holds.
//
//   queries held:  dQ += dS K                    keys held:  dK += dS' Q,  dV += P' dO
//
// Either way the held side is the rows of the scores, so P and dS feed the sums from the registers
// that they are born in. Nothing is added atomically, and every result repeats bit for bit.
#pragma once

#include "cuda/sm80/attention.h"
#include "cuda/sm80/side_tiles.h"
#include "cuda/warp/softmax_gradient.h"

namespace jax_attn::sm80 {

struct BackwardParams {
  Problem problem;
  BackwardBuffers buffers;
  cuda::StatisticsArrays statistics;
  gpu::WorkList work;
};

template <class Tiles>
class BackwardBlock {
  using Element = typename Tiles::Element;
  using Math = typename Tiles::Math;
  using Scores = typename Tiles::Scores;
  static constexpr int kFragments = Tiles::kFragments;
  static constexpr bool kHoldsKeys = Tiles::kSide == Side::kKeys;
  static constexpr int kChannels = Tiles::kHeadSize / Tiles::kChannelWarps;
  static constexpr int kValueChannels = Tiles::kValueSize / Tiles::kChannelWarps;

 public:
  struct Storage {
    SideTiles<Element, Tiles::kHeld, Tiles::kHeadSize, Tiles::kValueSize> held;
    SideTiles<Element, Tiles::kStreamed, Tiles::kHeadSize, Tiles::kValueSize, Scores::kRun>
        streamed[Tiles::kStages];
    // Of the streamed queries.
    float normaliser[Tiles::kStages][Tiles::kStreamed];
    float delta[Tiles::kStages][Tiles::kStreamed];
    gpu::Plan plan;
  };

  JAX_ATTN_DEVICE BackwardBlock(const BackwardParams& params, Storage& shared)
      : params_(params),
        shared_(shared),
        plan_(shared.plan),
        rows_(params.problem, plan_),
        first_channel_(Tiles::kChannelWarps == 1 ? 0 : warp::index() / Tiles::kRowWarps * kChannels) {
    clear(d_held_);
    clear(d_value_);
  }

  JAX_ATTN_DEVICE void run() {
    if (plan_.steps > 0) {
      shared_.held.template start_load<Tiles::kThreads>(side_rows(Tiles::kSide, plan_.head), plan_.first_row);
      const int heads = kHoldsKeys ? params_.work.heads_per_item : 1;
#pragma unroll 1
      for (int member = 0; member < heads; ++member) {
        if (member > 0) ptx::sync_block();
        sweep(plan_.head + member);
      }
    }
    store_gradients();
  }

 private:
  using Statistics = warp::QueryStatistics<std::conditional_t<kHoldsKeys, warp::PerColumn, warp::PerRow>>;

  JAX_ATTN_DEVICE SideRows<Element> side_rows(Side side, int head) const {
    return SideRows<Element>::of(params_.problem, params_.buffers, plan_.sequence, side, head);
  }

  JAX_ATTN_DEVICE void sweep(int head) {
    const SideRows<Element> streamed = side_rows(other(Tiles::kSide), head);
    Statistics statistics[kFragments];
    if constexpr (!kHoldsKeys) {
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        statistics[i] = Statistics::load(params_.statistics, rows_.tile(i, head, {}));
      }
    }
    for_each_step<Tiles>(
        params_.work, plan_, head,
        [&](gpu::Step step, int stage) {
          shared_.streamed[stage].template start_load<Tiles::kThreads>(streamed, step.first);
          if constexpr (kHoldsKeys) start_loading_statistics(head, step, stage);
        },
        [&](gpu::Step step, int stage, bool) {
          if (rows_.see_nothing_of(step)) return;
          if constexpr (kHoldsKeys) {
#pragma unroll
            for (Statistics& own : statistics) own = {{shared_.normaliser[stage]}, {shared_.delta[stage]}};
          }
          accumulate(head, step, stage, statistics);
        });
  }

  JAX_ATTN_DEVICE void start_loading_statistics(int head, gpu::Step step, int stage) {
    const int column = ptx::thread_index(), query = step.first + column;
    if (column >= Tiles::kStreamed) return;
    const int64_t row = params_.problem.row_offset(plan_.sequence, head) + query;
    ptx::copy_async<sizeof(float)>(ptx::shared_address(&shared_.normaliser[stage][column]),
                                   params_.statistics.normaliser + row, query >= 0);
    ptx::copy_async<sizeof(float)>(ptx::shared_address(&shared_.delta[stage][column]),
                                   params_.statistics.delta + row, query >= 0);
  }

  JAX_ATTN_DEVICE void accumulate(int head, gpu::Step step, int stage,
                                  const Statistics (&statistics)[kFragments]) {
    const auto& streamed = shared_.streamed[stage];
    Scores scores[kFragments], d_weights[kFragments];
    clear(scores);
    clear(d_weights);
    add_scores<Math>(scores, shared_.held.for_scores, rows_.first_in_tile(), streamed.for_scores);
    add_scores<Math>(d_weights, shared_.held.for_weights, rows_.first_in_tile(), streamed.for_weights);

    warp::Operand<Element, Tiles::kStreamed> weights[kFragments], d_scores[kFragments];
    const bool crosses_band = !rows_.see_all_of(step);
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      const auto tile = rows_.tile(i, head, step);
      warp::differentiate_softmax<true>(scores[i], d_weights[i], tile,
                                        tile.template pattern<true>(crosses_band, step.partial),
                                        statistics[i], params_.buffers.lse, plan_.scale);
      weights[i].round_from(scores[i]);
      d_scores[i].round_from(d_weights[i]);
    }
    if constexpr (kHoldsKeys) add_weighted_rows<Math>(d_value_, weights, streamed.for_weights, first_channel_);
    add_weighted_rows<Math>(d_held_, d_scores, streamed.for_scores, first_channel_);
  }

  JAX_ATTN_DEVICE void store_gradients() {
    const Problem& problem = params_.problem;
    const BackwardBuffers& buffers = params_.buffers;
    if constexpr (kHoldsKeys) {
      const int head = plan_.head / problem.group_size();
      store(buffers.d_key, problem.key_layout(), head, d_held_, plan_.scale);
      store(buffers.d_value, problem.value_layout(), head, d_value_, problem.dropout.gain);
    } else {
      store(buffers.d_query, problem.query_layout(), plan_.head, d_held_, problem.query_gradient_scale());
    }
  }

  template <class Sums>
  JAX_ATTN_DEVICE void store(void* data, Layout layout, int head, Sums (&sums)[kFragments], float factor) const {
    const auto target = warp::GlobalRows<Element>::of(data, layout, plan_.sequence.batch, head,
                                                      plan_.sequence.extent(Tiles::kSide));
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      sums[i].scale(factor);
      warp::store(target.from(rows_.first(i), first_channel_), sums[i]);
    }
  }

  const BackwardParams& params_;
  Storage& shared_;
  const gpu::Plan& plan_;
  const WarpRows<Tiles> rows_;
  const int first_channel_;
  WeightedSum<Element, kChannels> d_held_[kFragments];
  WeightedSum<Element, kValueChannels> d_value_[kFragments];  // unused unless it holds keys
};

template <class Tiles>
__global__ void __launch_bounds__(Tiles::kThreads, Tiles::kResidentBlocks)
    backward_kernel(const __grid_constant__ BackwardParams params) {
  run_block<Tiles, BackwardBlock<Tiles>>(params);
}

template <Side kHeld>
void backward(const Problem& problem, const BackwardBuffers& buffers,
              cuda::StatisticsArrays statistics, cuda::LaunchContext context) {
  constexpr Pass kPass = kHeld == Side::kKeys ? Pass::kKeyGradient : Pass::kQueryGradient;
  with_tiles<kPass>(problem, [&]<class Tiles>(Tiles) {
    const BackwardParams params{problem, buffers, statistics, plan_work<Tiles>(problem, context)};
    cuda::launch("the sm80 backward kernel", backward_kernel<Tiles>,
                 grid_for<Tiles, BackwardBlock<Tiles>>(params.work), context.stream, params);
  });
}

}  // namespace jax_attn::sm80
