// What a backward warpgroup does with one held tile and one streamed tile. With keys held:
//
//   P  = exp(K Q' * scale - lse)      dV += P dO
//   dS = P * (V dO' - delta)          dK += dS Q        dQ' += K' dS
//
// Scores have the held side for rows, so P and dS feed its gradients from the registers that they
// are born in. With queries held, dQ takes the place of dK and there is nothing else.
//
// Steps are numbered through the block's life, and a step's number selects its buffers.
#pragma once

#include <cstdint>

#include "cuda/device/scores/centring.h"
#include "cuda/device/scores/softmax_gradient.h"
#include "cuda/device/sm90/backward/scratch.h"
#include "cuda/device/sm90/backward/storage.h"
#include "cuda/device/sm90/backward/whole_heads.h"
#include "cuda/device/sm90/matmul.h"
#include "cuda/device/warp/global_rows.h"
#include "cuda/device/warp/long_sum.h"

namespace jax_attn::sm90 {

template <class Element, class Tiles>
class BackwardOperations {
 public:
  using Storage = BackwardStorage<Element, Tiles>;
  using Shape = BackwardShape<Tiles>;
  using Features = typename Tiles::Features;
  using Scores = Accumulator<Shape::kScoreColumns>;
  using RoundedScores = Operand<Element, Shape::kScoreColumns>;
  static constexpr bool kHoldsKeys = Tiles::kSide == Side::kKeys;
  static constexpr bool kStagesWords = kHoldsKeys && Features::may_have(kDropout);

  // What is read of a stage before its products start, behind which a read would wait long.
  struct Contents {
    BackwardStep step;
    OnlyIf<kStagesWords, warp::ColumnValues<Scores::kThreadColumns>> words;
  };

  // Where a step's queries lie among the sums of dQ.
  struct QueryPlace {
    int first;
    int first_pair;
    int head;  // only with whole heads, in place of that

    JAX_ATTN_DEVICE static QueryPlace of(const Contents& contents) {
      return {ptx::uniform(contents.step.place.first),
              Tiles::kTakesWholeHeads ? 0 : ptx::uniform(contents.step.first_pair),
              Tiles::kTakesWholeHeads ? ptx::uniform(contents.step.head) : 0};
    }
  };

  JAX_ATTN_DEVICE BackwardOperations(const BackwardParams<Tiles>& params, Storage& shared,
                                     const gpu::Task& task, int consumer, int held_stage)
      : params_(params),
        shared_(shared),
        task_(task),
        consumer_(consumer),
        held_(shared.held[held_stage]),
        scale_(task.scale),
        gain_(params.buffers.template gain_in<Element>(task.sequence.batch)),
        whole_head_(sums_of_whole_head(params, task, consumer)) {
    const Interval rows =
        Interval::of_size(task.first_row + Shape::first_row(consumer), kWarpgroupRows);
    const Interval seen = task.sequence.with_rows(Tiles::kSide).seen_by_all(rows);
    unmasked_ = {ptx::uniform(seen.begin), ptx::uniform(seen.end)};
    d_held_.clear();
    if constexpr (kHoldsKeys) d_value_.clear();
  }

  // Only for a task that has steps.
  JAX_ATTN_DEVICE void load_row_values() {
    const ScoreTile tile = tile_at(task_.head, 0);
    if constexpr (!kHoldsKeys) {
      row_statistics_ = {warp::PerRow::read(params_.statistics.normaliser, tile),
                         warp::PerRow::read(params_.statistics.delta, tile)};
    } else if (Features::has_dropout(params_.problem)) {
      key_words_ = tile.load_rows(params_.problem.dropout_words(task_.sequence, 0, Side::kKeys));
    }
  }

  JAX_ATTN_DEVICE Contents start_scores(uint32_t step, Scores& scores) const {
    shared_.pipeline.wait(step);
    Contents contents{ptx::load_shared(&shared_.steps[stage(step)]), {}};
    if constexpr (kStagesWords)
      contents.words = per_column(step, Statistics::kWord).template load<Scores>();
    start_product<Into::kOverwrite, Tiles::kHeadSize>(
        scores, held_.rows(Shape::first_row(consumer_)).unhoisted(),
        streamed(step).for_scores.rows(Shape::first_score_column(consumer_)));
    return contents;
  }

  JAX_ATTN_DEVICE void start_weight_gradient(uint32_t step, Scores& d_weights) const {
    start_product<Into::kOverwrite, Tiles::kValueSize>(
        d_weights, shared_.held_for_weights.rows(Shape::first_row(consumer_)).unhoisted(),
        streamed(step).for_weights.rows(Shape::first_score_column(consumer_)));
  }

  // Finishes both of those products, and derives P and dS from them.
  JAX_ATTN_DEVICE void differentiate_softmax(uint32_t step, const Contents& contents,
                                             Scores& scores, Scores& d_weights,
                                             RoundedScores& weights, RoundedScores& d_scores) {
    const auto gradient = softmax<1, 0>(step, contents, scores, d_weights);
    gradient.differentiate(scores, d_weights,
                           slope_terms(gradient.products.tile, gradient.products.visible));
    if constexpr (kHoldsKeys) weights.round_from(scores);
    d_scores.round_from(d_weights);
    if constexpr (!kHoldsKeys) row_sums_.add(d_scores);
  }

  // Its two halves may be taken apart. The numbers are of the products that follow each of its own.
  template <int kAfterScores, int kAfterWeightGradient>
  JAX_ATTN_DEVICE auto softmax(uint32_t step, const Contents& contents, Scores& scores,
                               Scores& d_weights) const {
    const int first_column =
        ptx::uniform(contents.step.place.first) + Shape::first_score_column(consumer_);
    const ScoreTile tile = tile_at(contents.step.head, first_column);
    const warp::ElementBits kept = kept_by_dropout(contents, tile);
    const bool is_partial =
        Tiles::kMayHaveMap && Features::is_partial(ptx::uniform(contents.step.place.partial));
    const bool needs_mask =
        is_partial || !unmasked_.contains(Interval::of_size(first_column, Shape::kScoreColumns));
    RunningProducts<kAfterScores, kAfterWeightGradient> products{
        scores, d_weights, tile, needs_mask, {}};
    if (kMasksAhead && needs_mask) products.visible = tile.template visible<Features>(is_partial);

    const auto add_bias = [tile, this](Scores& own, float factor) {
      warp::add_bias_less_log_sum(own, tile, factor, params_.buffers.lse);
    };
    return warp::softmax_gradient<Features, Scores>(
        params_.problem, params_.buffers, scale_, gain_, kept, statistics(step),
        warp::hook_tile<Features>(params_.problem, [tile] { return tile; }, add_bias), products);
  }

  // Writes this warpgroup's part of a tile that both multiply with.
  JAX_ATTN_DEVICE void share(const RoundedScores& part, typename Storage::ScoreTile& tile) const {
    store_transposed(part, tile, Shape::first_score_column(consumer_), Shape::first_row(consumer_));
  }

  // These two take P and dS in registers or in shared memory.
  template <class Left>
  JAX_ATTN_DEVICE void start_value_gradient(uint32_t step, Left&& weights) {
    start_product<Into::kAccumulate, Tiles::kStreamed>(
        d_value_, weights, streamed(step).for_weights.columns(Shape::first_channel(consumer_)));
  }

  template <class Left>
  JAX_ATTN_DEVICE void start_held_gradient(uint32_t step, Left&& d_scores) {
    start_product<Into::kAccumulate, Tiles::kStreamed>(
        d_held_, d_scores, streamed(step).for_scores.columns(Shape::first_channel(consumer_)));
  }

  template <int kStillRunning = 0>
  JAX_ATTN_DEVICE void finish_gradients(uint32_t step) {
    finish_products<kStillRunning>(d_held_);
    if constexpr (kHoldsKeys) d_value_.pin();
    shared_.pipeline.release(step);
  }

  template <class Part>
  JAX_ATTN_DEVICE void start_query_gradient(uint32_t step, Part& part) const {
    const auto& keys = Tiles::kCentresKeys ? shared_.centred_keys() : held_;
    const auto channels = keys.columns(Part::first_channel(consumer_)).unhoisted();
    const auto queries =
        shared_.d_scores[Exchange::buffer(step)].rows(Part::first_query(consumer_));
    if constexpr (Tiles::kTakesWholeHeads) {
      start_product<Into::kAccumulate, Tiles::kHeld>(part.sums, queries, channels);
    } else {
      start_product<Into::kOverwrite, Tiles::kHeld>(part.sums, channels, queries);
    }
  }

  // Some time before that, as it may load from memory.
  template <class Part>
  JAX_ATTN_DEVICE void prepare_query_gradient(Part& part, QueryPlace place) const {
    if constexpr (Tiles::kTakesWholeHeads) whole_head_.start(part.sums, place.head, place.first);
  }

  template <class Part>
  JAX_ATTN_DEVICE void add_query_gradient(Part& part, QueryPlace place) const {
    part.sums.pin();
    if constexpr (Tiles::kTakesWholeHeads) {
      whole_head_.add(part.sums, place.head, place.first);
    } else if (Part::has_channels(consumer_)) {
      // Only the general kernel has no registers for both ways of finding the addresses.
      add_query_sums(params_.scratch, part.sums, place.first_pair, place.first,
                     Part::first_query(consumer_), Part::first_channel(consumer_),
                     place.first < 0 || Features::may_have(kBias));
    }
  }

  // See warp/long_sum.h. The runs are of the steps after the first. No product may be running.
  using RunEnd = warp::RunEnd<Element, Tiles::kStreamed>;
  using EarlierRuns =
      warp::EarlierRuns<Accumulator<Shape::kChannels + Shape::kValueChannels>::kSize>;

  JAX_ATTN_DEVICE void end_run(uint32_t steps_left, EarlierRuns& earlier) {
    if (const RunEnd end{steps_left, ptx::uniform(task_.steps) - 1u}) [[unlikely]] {
      earlier.prepare(end);
      earlier.collect(end, 0, d_held_);
      if constexpr (kHoldsKeys) earlier.collect(end, d_held_.kSize, d_value_);
    }
  }

  JAX_ATTN_DEVICE void store_gradients() {
    const Problem& problem = params_.problem;
    const BackwardBuffers& buffers = params_.buffers;
    if constexpr (kHoldsKeys) {
      if constexpr (Features::may_have(kDropout)) d_value_.scale(problem.dropout.gain);
      d_held_.scale(scale_ * buffers.inverse_of(gain_));
      const int head = problem.key_head(task_.head);
      const passes::KeySums& sums = params_.scratch.key_sums;
      if (kMayAddKeySums && sums && (sums.tail.size() == 0 || task_.is_part())) {
        add(own_sums(sums.values, problem.value_layout(), head), d_value_);
        add(own_sums(sums.keys, problem.key_layout(), head), d_held_);
      } else {
        store(own_rows<Element>(buffers.d_value, problem.value_layout(), head), d_value_);
        store(own_rows<Element>(buffers.d_key, problem.key_layout(), head), d_held_);
      }
    } else {
      row_sums_.template correct<Element>(d_held_, problem, buffers, task_.sequence, task_.head,
                                          first_row(), 0);
      d_held_.scale(buffers.query_gradient_factor(problem, task_.sequence.batch));
      store(own_rows<Element>(buffers.d_query, problem.query_layout(), task_.head), d_held_);
    }
  }

 private:
  using ScoreTile = warp::ScoreTile<Scores, Tiles::kSide>;
  using Statistics = typename ScratchFor<Tiles>::Statistics;
  using PerColumn = warp::PerColumn<Statistics::kArrays>;

  static constexpr bool kMayAddKeySums = !Tiles::kOneSided && !Tiles::kTakesWholeHeads;

  // What is visible is worked out beside the products where that takes loads, or the slopes' sums
  // need it.
  static constexpr bool kMasksAhead = Tiles::kMayHaveMap || ScoreHook<Features>::kMayBeNonlinear;

  template <int kAfterScores, int kAfterWeightGradient>
  struct RunningProducts {
    static constexpr bool kLoadBeforeWaiting = Tiles::kPreloadStatistics;
    Scores& scores;
    Scores& d_weights;
    ScoreTile tile;
    bool needs_mask;
    warp::ElementBits visible;  // if kMasksAhead

    JAX_ATTN_DEVICE void finish_scores() const { finish_products<kAfterScores>(scores); }
    JAX_ATTN_DEVICE void finish_weight_gradient() const {
      finish_products<kAfterWeightGradient>(d_weights);
    }

    template <class... Results>
    JAX_ATTN_DEVICE void hide(Results&... results) const {
      if (needs_mask) warp::hide_gradient(kMasksAhead ? visible : tile.in_band(), results...);
    }
  };

  JAX_ATTN_DEVICE static auto sums_of_whole_head(const BackwardParams<Tiles>& params,
                                                 const gpu::Task& task, int consumer) {
    if constexpr (Tiles::kTakesWholeHeads) {
      return WholeHeadSums<Element, Tiles>(params, task, consumer);
    } else {
      return Absent{};
    }
  }

  // A kernel that gives no dQ has no use for them.
  JAX_ATTN_DEVICE auto slope_terms(const ScoreTile& tile, warp::ElementBits visible) {
    if constexpr (!kHoldsKeys) {
      return typename warp::HeldRowSums<Features>::SlopeTerms{row_sums_, visible};
    } else if constexpr (Tiles::kOneSided) {
      return warp::IgnoreSlopeTerms{};
    } else {
      return warp::StreamedSlopeTerms<Element, Scores>(params_.buffers.centring.slope_sums, tile,
                                                       visible);
    }
  }

  JAX_ATTN_DEVICE static int stage(uint32_t step) { return Pipeline<Tiles::kStages>::stage(step); }
  JAX_ATTN_DEVICE const auto& streamed(uint32_t step) const {
    return shared_.streamed[stage(step)];
  }

  // Of this warp.
  JAX_ATTN_DEVICE int first_row() const {
    return task_.first_row + Shape::first_row(consumer_) + warp_first_row();
  }

  JAX_ATTN_DEVICE ScoreTile tile_at(int head, int first_column) const {
    return {params_.problem, task_.sequence, head, first_row(), first_column};
  }

  template <class T>
  JAX_ATTN_DEVICE warp::GlobalRows<T> own_rows(void* data, Layout layout, int head) const {
    const Sequence& sequence = task_.sequence;
    return warp::GlobalRows<T>::of(data, layout, sequence.batch, head,
                                   sequence.extent(Tiles::kSide))
        .from(first_row(), Shape::first_channel(consumer_));
  }

  JAX_ATTN_DEVICE warp::GlobalRows<float> own_sums(float* data, Layout layout, int head) const {
    const passes::KeySums& sums = params_.scratch.key_sums;
    if (!Tiles::kSplitsTail || sums.tail.size() == 0) return own_rows<float>(data, layout, head);
    const Interval item =
        Interval::of_size(task_.first_partial_row % sums.tail.size(), Tiles::kHeld);
    return warp::GlobalRows<float>::of(data, sums.layout(layout), 0, 0, item)
        .from(first_row() - task_.first_row, Shape::first_channel(consumer_));
  }

  JAX_ATTN_DEVICE PerColumn per_column(uint32_t step, int which) const {
    const int group = Shape::first_score_column(consumer_) / Statistics::kQueries;
    return {shared_.statistics[stage(step)][group].values[which]};
  }

  JAX_ATTN_DEVICE auto statistics(uint32_t step) const {
    if constexpr (kHoldsKeys) {
      return warp::QueryStatistics<PerColumn>{per_column(step, Statistics::kNormaliser),
                                              per_column(step, Statistics::kDelta)};
    } else {
      return row_statistics_;
    }
  }

  JAX_ATTN_DEVICE warp::ElementBits kept_by_dropout(const Contents& contents,
                                                    const ScoreTile& tile) const {
    if constexpr (kStagesWords) {
      if (!Features::has_dropout(params_.problem)) return {};
      uint32_t words[Scores::kThreadColumns];
#pragma unroll
      for (int column = 0; column < Scores::kThreadColumns; ++column)
        words[column] = ptx::bits_of(contents.words.own[column]);
      warp::ElementBits kept = tile.kept_by_dropout(key_words_, words);
      ptx::pin(kept.rows[0]), ptx::pin(kept.rows[1]);
      return kept;
    } else {
      return tile.template kept<Features>();
    }
  }

  const BackwardParams<Tiles>& params_;
  Storage& shared_;
  const gpu::Task& task_;
  const int consumer_;
  const typename Storage::HeldTile& held_;
  const float scale_;
  const float gain_;
  Interval unmasked_;  // columns
  const OnlyIf<Tiles::kTakesWholeHeads, WholeHeadSums<Element, Tiles>> whole_head_;
  OnlyIf<!kHoldsKeys, warp::QueryStatistics<warp::PerRow>> row_statistics_;
  OnlyIf<!kHoldsKeys, warp::HeldRowSums<Features>> row_sums_;
  warp::RowPair<uint32_t> key_words_{};
  Accumulator<Shape::kChannels> d_held_;
  OnlyIf<kHoldsKeys, Accumulator<Shape::kValueChannels>> d_value_;
};

}  // namespace jax_attn::sm90
