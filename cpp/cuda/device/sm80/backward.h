// The portable backward kernel, which gives the gradients of whichever side it holds.
//
//   queries held:  dQ += dS K                    keys held:  dK += dS' Q,  dV += P' dO
//
// Either way the held side is the rows of the scores, so P and dS feed the sums from the registers
// that they are born in. Two launches thus need no atomics, and repeat bit for bit. One launch that
// holds keys can give dQ as well, by way of query_sums.h, in five products instead of seven.
#pragma once

#include "cuda/device/mma/side_tiles.h"
#include "cuda/device/scores/softmax_gradient.h"
#include "cuda/device/sm80/query_sums.h"
#include "cuda/device/sm80/staged_bias.h"
#include "cuda/device/warp/long_sum.h"

namespace jax_attn::sm80 {

// What a step needs of each query. Only a staged bias has the log-sum-exp staged with it.
enum Statistic { kNormaliser, kDelta, kLogSum };

template <class Tiles>
struct BackwardStorage {
  using Element = typename Tiles::Element;
  using Scores = typename Tiles::Scores;
  static constexpr int kStatistics = Tiles::kStagesBias ? 3 : 2;

  SideTiles<Element, Tiles::kHeld, Tiles::kHeadSize, Tiles::kValueSize> held;
  SideTiles<Element, Tiles::kStreamed, Tiles::kHeadSize, Tiles::kValueSize, Scores::kRun>
      streamed[Tiles::kStages];
  OnlyIf<Tiles::kStagesBias, StagedBias<Tiles>[Tiles::kStages]> bias;
  OnlyIf<Tiles::kSumsQueries, ScoreGradientTile<Tiles>[Tiles::kStages]> d_scores;
  alignas(16) float statistics[Tiles::kStages][kStatistics]
                              [Tiles::kStreamed];  // of the streamed queries
  gpu::Task task;
};

template <class Tiles>
class BackwardBlock {
  using Element = typename Tiles::Element;
  using Math = typename Tiles::Math;
  using Scores = typename Tiles::Scores;
  using Features = typename Tiles::Features;
  static constexpr int kFragments = Tiles::kFragments;
  static constexpr bool kHoldsKeys = Tiles::kSide == Side::kKeys;
  static constexpr int kChannels = Tiles::kHeadSize / Tiles::kChannelWarps;
  static constexpr int kValueChannels = Tiles::kValueSize / Tiles::kChannelWarps;

  using HeldGradient = WeightedSum<Element, kChannels>;
  using ValueGradient = WeightedSum<Element, kValueChannels>;
  using RunEnd = warp::RunEnd<Element, Tiles::kStreamed>;
  using EarlierRuns =
      warp::EarlierRuns<HeldGradient::kSize + kHoldsKeys * ValueGradient::kSize>[kFragments];

  static constexpr int kNoStage = -1;

  static constexpr int kStatistics = BackwardStorage<Tiles>::kStatistics;

 public:
  using Storage = BackwardStorage<Tiles>;

  JAX_ATTN_DEVICE BackwardBlock(const BackwardParams<Tiles>& params, Storage& shared)
      : params_(params),
        shared_(shared),
        task_(shared.task),
        rows_(params.problem, task_),
        scale_(task_.scale),
        gain_(params.buffers.template gain_in<Element>(task_.sequence.batch)),
        first_channel_(Tiles::kChannelWarps == 1 ? 0
                                                 : warp::index() / Tiles::kRowWarps * kChannels) {
    clear(d_held_);
    clear(d_value_);
  }

  JAX_ATTN_DEVICE void run() {
    if (task_.steps > 0) {
      start_held_load<Tiles::kThreads>(shared_.held, side_rows(Tiles::kSide, task_.head),
                                       task_.first_row);
      const int heads = kHoldsKeys ? params_.work.heads_per_item : 1;
      EarlierRuns earlier;
      RunEnd end = RunEnd::before(task_.steps);
#pragma unroll 1
      for (int member = 0; member < heads; ++member) {
        if (member > 0) ptx::sync_block();
        main_loop(task_.head + member, end, earlier);
      }
    }
    store_gradients();
  }

 private:
  JAX_ATTN_DEVICE SideRows<Element> side_rows(Side side, int head) const {
    return SideRows<Element>::of(params_.problem, params_.buffers, task_.sequence, side, head);
  }

  JAX_ATTN_DEVICE const float* array_of(int statistic) const {
    if (statistic == kLogSum) return params_.buffers.lse;
    return statistic == kDelta ? params_.statistics.delta : params_.statistics.normaliser;
  }

  JAX_ATTN_DEVICE auto per_query(Statistic statistic, int fragment, int stage) const {
    if constexpr (kHoldsKeys) {
      return warp::PerColumn<>{shared_.statistics[stage][statistic]};
    } else {
      return row_statistics_[fragment][statistic];
    }
  }

  JAX_ATTN_DEVICE void main_loop(int head, RunEnd& end, EarlierRuns& earlier) {
    const LoaderOf<decltype(shared_.streamed), Tiles::kThreads> streamed(
        side_rows(other(Tiles::kSide), head));
    const float* const own_statistic = statistic_to_copy(head);
    const auto bias = bias_loader<Tiles>(params_.problem, task_, head);
    if constexpr (!kHoldsKeys) {
#pragma unroll
      for (int i = 0; i < kFragments * kStatistics; ++i) {
        const int fragment = i / kStatistics, statistic = i % kStatistics;
        row_statistics_[fragment][statistic] =
            warp::PerRow::read(array_of(statistic), rows_.tile(fragment, head, {}));
      }
    }
    int last_stage = kNoStage, last_query = 0;
    for_each_step<Tiles>(
        params_.work, task_, head,
        [&](gpu::Step step, int stage, auto is_ragged) {
          constexpr bool kRagged = decltype(is_ragged)::value;
          streamed.template start<kRagged>(shared_.streamed[stage], step.first);
          if constexpr (Tiles::kStagesBias) bias.template start<kRagged>(shared_.bias[stage], step);
          if constexpr (kHoldsKeys) start_copy_of_statistic(own_statistic, step, stage);
        },
        [&](gpu::Step step, int stage, bool) {
          if (Tiles::kSumsQueries || !rows_.see_nothing_of(step)) accumulate(head, step, stage);
          if (last_stage != kNoStage) add_query_gradient(head, last_stage, last_query);
          last_stage = stage, last_query = step.first;
          if (end.after_step()) [[unlikely]]
            end_run(end, earlier);
        });
    if (!Tiles::kSumsQueries || last_stage == kNoStage) return;
    ptx::sync_block();
    add_query_gradient(head, last_stage, last_query);
  }

  JAX_ATTN_DEVICE void end_run(RunEnd end, EarlierRuns& earlier) {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      earlier[i].prepare(end);
      earlier[i].collect(end, 0, d_held_[i]);
      if constexpr (kHoldsKeys) earlier[i].collect(end, HeldGradient::kSize, d_value_[i]);
    }
  }

  // It trails by a step, so that the barrier which brings the next tiles also brings everyone's dS.
  JAX_ATTN_DEVICE void add_query_gradient(int head, int stage, int first_query) const {
    if constexpr (Tiles::kSumsQueries) {
      const Problem& problem = params_.problem;
      float* const row_sums = params_.buffers.centring.row_sums;
      shared_.d_scores[stage].add_product(
          shared_.held.for_scores, first_query,
          QuerySums<Tiles>{params_.query_sums}.own(problem, task_.sequence, task_.place.sequence,
                                                   head),
          row_sums ? row_sums + problem.row_offset(task_.sequence, head) : nullptr);
    }
  }

  // Where keys are held, a thread copies one statistic of one of a step's queries.
  JAX_ATTN_DEVICE const float* statistic_to_copy(int head) const {
    const uint32_t thread = ptx::held_thread_index();
    const float* own = array_of(thread / Tiles::kStreamed) +
                       params_.problem.row_offset(task_.sequence, head) + thread % Tiles::kStreamed;
    ptx::pin(own);
    return own;
  }

  JAX_ATTN_DEVICE void start_copy_of_statistic(const float* own, gpu::Step step, int stage) {
    static_assert(kStatistics * Tiles::kStreamed <= Tiles::kThreads);
    const uint32_t thread = ptx::held_thread_index();
    if (thread >= kStatistics * Tiles::kStreamed) return;
    ptx::copy_async<sizeof(float)>(
        ptx::shared_address(shared_.statistics[stage]) + thread * sizeof(float), own + step.first,
        step.first + static_cast<int>(thread % Tiles::kStreamed) >= 0);
  }

  JAX_ATTN_DEVICE bool needs_mask(gpu::Step step) const {
    return step.partial || !rows_.see_all_of(step);
  }

  JAX_ATTN_DEVICE warp::ElementBits visible(int fragment, int head, gpu::Step step) const {
    return rows_.tile(fragment, head, step).template visible<Features>(step.partial);
  }

  // The kernel that gives all gradients takes no nonlinear score mod.
  JAX_ATTN_DEVICE auto slope_terms(int fragment, int head, gpu::Step step) {
    if constexpr (kHoldsKeys) {
      return warp::IgnoreSlopeTerms{};
    } else {
      const bool tests = ScoreHook<Features>::is_nonlinear(params_.problem) && needs_mask(step);
      return typename warp::HeldRowSums<Features>::SlopeTerms{
          row_sums_[fragment], tests ? visible(fragment, head, step) : warp::ElementBits{}};
    }
  }

  JAX_ATTN_DEVICE void accumulate(int head, gpu::Step step, int stage) {
    const auto& streamed = shared_.streamed[stage];
    Scores scores[kFragments], d_weights[kFragments];
    clear(scores);
    clear(d_weights);
    add_scores<Math>(scores, shared_.held.for_scores, rows_.first_in_tile(), streamed.for_scores);
    add_scores<Math>(d_weights, shared_.held.for_weights, rows_.first_in_tile(),
                     streamed.for_weights);

#pragma unroll
    for (int i = 0; i < kFragments; ++i)
      differentiate_softmax(head, step, stage, i, scores[i], d_weights[i]);
    if (needs_mask(step)) {
#pragma unroll
      for (int i = 0; i < kFragments; ++i)
        warp::hide_gradient(visible(i, head, step), scores[i], d_weights[i]);
    }

    warp::Operand<Element, Tiles::kStreamed> weights[kFragments], d_scores[kFragments];
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      weights[i].round_from(scores[i]);
      d_scores[i].round_from(d_weights[i]);
      if constexpr (!kHoldsKeys) row_sums_[i].template add</*kInTf32=*/!Math::kSplit>(d_scores[i]);
      if constexpr (Tiles::kSumsQueries)
        shared_.d_scores[stage].write(d_scores[i], rows_.first_in_tile(i));
    }
    if constexpr (kHoldsKeys)
      add_weighted_rows<Math>(d_value_, weights, streamed.for_weights, first_channel_);
    add_weighted_rows<Math>(d_held_, d_scores, streamed.for_scores, first_channel_);
  }

  JAX_ATTN_DEVICE void differentiate_softmax(int head, gpu::Step step, int stage, int fragment,
                                             Scores& scores, Scores& d_weights) {
    const auto tile = rows_.tile(fragment, head, step);
    const auto add_bias = [&](Scores& own, float factor) {
      if constexpr (Tiles::kStagesBias) {
        shared_.bias[stage].add_to(own, rows_.first_in_tile(fragment), factor);
        warp::subtract_log_sum(own, per_query(kLogSum, fragment, stage).template load<Scores>());
      } else {
        warp::add_bias_less_log_sum(own, tile, factor, params_.buffers.lse);
      }
    };
    const warp::QueryStatistics<std::conditional_t<kHoldsKeys, warp::PerColumn<>, warp::PerRow>>
        statistics{per_query(kNormaliser, fragment, stage), per_query(kDelta, fragment, stage)};
    warp::softmax_gradient<Features, Scores>(params_.problem, params_.buffers, scale_, gain_,
                                             tile.template kept<Features>(), statistics,
                                             warp::hook_tile<Features>(
                                                 params_.problem, [&] { return tile; }, add_bias))
        .differentiate(scores, d_weights, slope_terms(fragment, head, step));
  }

  JAX_ATTN_DEVICE void store_gradients() {
    const Problem& problem = params_.problem;
    const BackwardBuffers& buffers = params_.buffers;
    if constexpr (kHoldsKeys) {
      const int head = problem.key_head(task_.head);
      store(buffers.d_key, problem.key_layout(), head, d_held_, scale_ * buffers.inverse_of(gain_));
      store(buffers.d_value, problem.value_layout(), head, d_value_, problem.dropout.gain);
    } else {
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        row_sums_[i].template correct<Element>(d_held_[i], problem, buffers, task_.sequence,
                                               task_.head, rows_.first(i), first_channel_);
      }
      store(buffers.d_query, problem.query_layout(), task_.head, d_held_,
            buffers.query_gradient_factor(problem, task_.sequence.batch));
    }
  }

  template <class Sums>
  JAX_ATTN_DEVICE void store(void* data, Layout layout, int head, Sums (&sums)[kFragments],
                             float factor) const {
    const auto target = warp::GlobalRows<Element>::of(data, layout, task_.sequence.batch, head,
                                                      task_.sequence.extent(Tiles::kSide));
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      sums[i].scale(factor);
      warp::store(target.from(rows_.first(i), first_channel_), sums[i]);
    }
  }

  const BackwardParams<Tiles>& params_;
  Storage& shared_;
  const gpu::Task& task_;
  const WarpRows<Tiles> rows_;
  const float scale_;
  const float gain_;
  const int first_channel_;
  warp::PerRow row_statistics_[kFragments][kStatistics];  // unused if it holds keys
  warp::HeldRowSums<Features> row_sums_[kFragments];      // likewise
  HeldGradient d_held_[kFragments];
  ValueGradient d_value_[kFragments];  // unused unless it holds keys
};

template <class Tiles>
JAX_ATTN_DEVICE void run_kernel(Backward<Tiles>, const BackwardParams<Tiles>& params) {
  run_block<Tiles, BackwardBlock<Tiles>>(params);
}

}  // namespace jax_attn::sm80
