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

#include "cuda/sm90/backward_block.h"
#include "cuda/sm90/matmul.h"
#include "cuda/warp/global_rows.h"
#include "cuda/warp/softmax_gradient.h"

namespace jax_attn::sm90 {

template <class Element, class Tiles>
class BackwardOperations {
 public:
  using Storage = BackwardStorage<Element, Tiles>;
  using Shape = BackwardShape<Tiles>;
  using Scores = Accumulator<Shape::kScoreColumns>;
  using RoundedScores = Operand<Element, Shape::kScoreColumns>;
  static constexpr bool kHoldsKeys = Tiles::kSide == Side::kKeys;

  JAX_ATTN_DEVICE BackwardOperations(const BackwardParams<Tiles>& params, Storage& shared,
                                     const gpu::Plan& plan, int consumer, int held_stage)
      : params_(params),
        shared_(shared),
        plan_(plan),
        consumer_(consumer),
        held_(shared.held[held_stage]) {
    const Interval rows = Interval::of_size(plan.first_row + Shape::first_row(consumer), kWarpgroupRows);
    const Interval seen = plan.sequence.with_rows(Tiles::kSide).seen_by_all(rows);
    unmasked_ = {ptx::uniform(seen.begin), ptx::uniform(seen.end)};
    d_held_.clear();
    if constexpr (kHoldsKeys) d_value_.clear();
  }

  // Only for a plan that has steps.
  JAX_ATTN_DEVICE void load_row_statistics() {
    if constexpr (!kHoldsKeys) row_statistics_ = RowValues::load(params_.statistics, tile_at(plan_.head, 0));
  }

  JAX_ATTN_DEVICE void start_scores(uint32_t step, Scores& scores) const {
    shared_.pipeline.wait(step);
    start_product<Into::kOverwrite, Tiles::kHeadSize>(
        scores, held_.for_scores.rows(Shape::first_row(consumer_)),
        streamed(step).for_scores.rows(Shape::first_score_column(consumer_)));
  }

  JAX_ATTN_DEVICE void start_weight_gradient(uint32_t step, Scores& d_weights) const {
    start_product<Into::kOverwrite, Tiles::kValueSize>(
        d_weights, held_.for_weights.rows(Shape::first_row(consumer_)),
        streamed(step).for_weights.rows(Shape::first_score_column(consumer_)));
  }

  // Finishes both of those products, and derives P and dS from them.
  JAX_ATTN_DEVICE void differentiate_softmax(uint32_t step, Scores& scores, Scores& d_weights,
                                             RoundedScores& weights, RoundedScores& d_scores) const {
    if constexpr (kHoldsKeys && !Tiles::kGeneral) {
      // Without features, the exponentials need not wait for dP.
      exponentiate<1>(step, scores);
      weigh<0>(step, d_weights, scores);
    } else {
      const ScoreTile tile = tile_of(step);
      const bool is_partial = Tiles::kGeneral && ptx::uniform(shared_.steps[stage(step)].step.partial);
      const warp::Pattern pattern = tile.template pattern<Tiles::kGeneral>(crosses_band(tile), is_partial);
      finish_products<0>(scores, d_weights);
      warp::differentiate_softmax<Tiles::kGeneral>(scores, d_weights, tile, pattern, statistics(step),
                                                   params_.buffers.lse, plan_.scale);
    }
    if constexpr (kHoldsKeys) weights.round_from(scores);
    d_scores.round_from(d_weights);
  }

  // Finishes the scores, and turns them into P.
  template <int kStillRunning>
  JAX_ATTN_DEVICE void exponentiate(uint32_t step, Scores& scores) const {
    const ScoreTile tile = tile_of(step);
    const float factor = plan_.scale * kLog2E;
    finish_beside<kStillRunning>(scores, statistics(step).normaliser, [=](float& value, float normaliser, int, int) {
      value = ptx::exp2(ptx::fma(value, factor, -normaliser));
    });
    if (crosses_band(tile)) keep_only(scores, tile.in_band(), 0.0f);
    scores.pin();
  }

  // Finishes dP, and turns it into dS. P may have been rounded.
  template <int kStillRunning, class Weights>
  JAX_ATTN_DEVICE void weigh(uint32_t step, Scores& d_weights, const Weights& weights) const {
    finish_beside<kStillRunning>(d_weights, statistics(step).delta, [&](float& value, float delta, int row, int column) {
      value = weights.at(row, column) * (value - delta);
    });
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
    start_product<Into::kOverwrite, Tiles::kHeld>(
        part.sums, held_.for_scores.columns(Part::first_channel(consumer_)),
        shared_.d_scores[Exchange::buffer(step)].rows(Part::first_query(consumer_)));
  }

  // Where the sums of the step's dQ lie. Only until its gradients have been finished.
  JAX_ATTN_DEVICE int scratch_index(uint32_t step) const { return shared_.steps[stage(step)].scratch_index; }

  // Adds straight from registers. Staging for a TMA reduction would cost shared-memory bandwidth,
  // which is what this kernel has least of.
  template <class Part>
  JAX_ATTN_DEVICE void add_query_gradient(Part& part, int scratch_index) const {
    const int warp = ptx::thread_index() / warp::kThreads - kWarpgroupWarps;
    auto& run = params_.scratch.query_gradient[scratch_index].runs[warp];
    part.sums.pin();
#pragma unroll
    for (int i = 0; i < part.sums.kSize; i += 4) {
      const float* const values = part.sums.values + i;
      ptx::reduce_add(&run.vectors[Part::kFirstVector + i / 4][warp::lane()],
                      float4{values[0], values[1], values[2], values[3]});
    }
  }

  JAX_ATTN_DEVICE void store_gradients() {
    const Problem& problem = params_.problem;
    const BackwardBuffers& buffers = params_.buffers;
    if constexpr (kHoldsKeys) {
      if constexpr (Tiles::kGeneral) d_value_.scale(problem.dropout.gain);
      d_held_.scale(plan_.scale);
      const int head = plan_.head / problem.group_size();
      if (!Tiles::kOneSided && params_.scratch.key_gradient) {
        add(own_rows<float>(params_.scratch.value_gradient, problem.value_layout(), head), d_value_);
        add(own_rows<float>(params_.scratch.key_gradient, problem.key_layout(), head), d_held_);
      } else {
        store(own_rows<Element>(buffers.d_value, problem.value_layout(), head), d_value_);
        store(own_rows<Element>(buffers.d_key, problem.key_layout(), head), d_held_);
      }
    } else {
      d_held_.scale(problem.query_gradient_scale());
      store(own_rows<Element>(buffers.d_query, problem.query_layout(), plan_.head), d_held_);
    }
  }

 private:
  using ScoreTile = warp::ScoreTile<Scores, Tiles::kSide>;
  using RowValues = warp::QueryStatistics<warp::PerRow>;

  JAX_ATTN_DEVICE static int stage(uint32_t step) { return Pipeline<Tiles::kStages>::stage(step); }
  JAX_ATTN_DEVICE const auto& streamed(uint32_t step) const { return shared_.streamed[stage(step)]; }

  // Of this warp.
  JAX_ATTN_DEVICE int first_row() const {
    return plan_.first_row + Shape::first_row(consumer_) + warp_first_row();
  }

  JAX_ATTN_DEVICE ScoreTile tile_at(int head, int first_column) const {
    return {params_.problem, plan_.sequence, head, first_row(), first_column};
  }

  JAX_ATTN_DEVICE ScoreTile tile_of(uint32_t step) const {
    const BackwardStep& note = shared_.steps[stage(step)];
    return tile_at(note.head, ptx::uniform(note.step.first) + Shape::first_score_column(consumer_));
  }

  JAX_ATTN_DEVICE bool crosses_band(const ScoreTile& tile) const {
    return !unmasked_.contains(Interval::of_size(tile.first_column, Shape::kScoreColumns));
  }

  template <class T>
  JAX_ATTN_DEVICE warp::GlobalRows<T> own_rows(void* data, Layout layout, int head) const {
    const Sequence& sequence = plan_.sequence;
    return warp::GlobalRows<T>::of(data, layout, sequence.batch, head, sequence.extent(Tiles::kSide))
        .from(first_row(), Shape::first_channel(consumer_));
  }

  JAX_ATTN_DEVICE auto statistics(uint32_t step) const {
    if constexpr (kHoldsKeys) {
      const auto& all = shared_.statistics[stage(step)];
      const int first = Shape::first_score_column(consumer_);
      return warp::QueryStatistics<warp::PerColumn>{{all.normaliser + first}, {all.delta + first}};
    } else {
      return row_statistics_;
    }
  }

  // Finishes a product and visits it with a statistic of each column. Loads queue behind wgmma's
  // own reads of shared memory, so they go first wherever the registers allow.
  template <int kStillRunning, class Visit>
  JAX_ATTN_DEVICE static void finish_beside(Scores& product, warp::PerColumn statistic, Visit visit) {
    float own[Scores::kThreadColumns];
    if constexpr (!Tiles::kPreloadStatistics) finish_products<kStillRunning>(product);
    statistic.load<Scores>(own);
    if constexpr (Tiles::kPreloadStatistics) finish_products<kStillRunning>(product);
    product.for_each([&](float& value, int row, int column) { visit(value, own[column], row, column); });
  }

  const BackwardParams<Tiles>& params_;
  Storage& shared_;
  const gpu::Plan& plan_;
  const int consumer_;
  const typename Storage::Held& held_;
  Interval unmasked_;  // columns
  OnlyIf<!kHoldsKeys, RowValues> row_statistics_;
  Accumulator<Shape::kChannels> d_held_;
  OnlyIf<kHoldsKeys, Accumulator<Shape::kValueChannels>> d_value_;
};

}  // namespace jax_attn::sm90
