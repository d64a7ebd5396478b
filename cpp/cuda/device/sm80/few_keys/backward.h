// The backward pass where all keys fit one tile. It needs no pass before or after it.
//
// A block holds the keys of one head and streams tiles of queries. A step has two halves:
//
//   by queries   a warp has 16 queries and all keys    P, dS, and dQ = dS K, which is then complete
//   by keys      a warp has 16 keys and all queries    dV += P' dO,  dK += dS' Q
//
// P and dS pass between them through shared memory. The next step's queries load during both
// halves, and the next item's keys during the second.
#pragma once

#include "cuda/device/few_keys/row_gradient.h"
#include "cuda/device/few_keys/steps.h"
#include "cuda/device/mma/side_tiles.h"
#include "cuda/device/sm80/few_keys/tiles.h"

namespace jax_attn::sm80::few_keys {

// P or dS of a step, with queries for rows.
template <class Element, int kSize>
class SquareTile {
  using Operand = warp::Operand<Element, kSize>;

 public:
  JAX_ATTN_DEVICE void write_own_rows(const Operand& rows) {
    const auto own = tile_.cursor(warp_first_row() + warp::quad(), 0);
    const uint32_t within_chunk = warp::lane_in_quad() * sizeof(uint32_t);
#pragma unroll
    for (int i = 0; i < 4 * Operand::kSteps; ++i) {
      const uint32_t word[] = {rows.registers[i / 4][i % 4]};
      ptx::store_shared_words(own.at(i % 2 * 8, i / 2) + within_chunk, word);
    }
  }

  // As the rows of the transpose.
  JAX_ATTN_DEVICE void read_own_columns(Operand& columns) const {
    const uint32_t lane = warp::lane();
    const auto own = tile_.cursor(lane / 16 * 8 + lane % 8, warp_first_row() / 8 + lane / 8 % 2);
#pragma unroll
    for (int step = 0; step < Operand::kSteps; ++step)
      ptx::load_matrices_transposed(columns.registers[step], own.at(step * Operand::kStepDepth, 0));
  }

 private:
  mma::SharedTile<Element, kSize, kSize> tile_;
};

template <class Element, class Tiles>
struct BackwardStorage {
  using SideTiles = mma::SideTiles<Element, Tiles::kSize, Tiles::kHeadSize, Tiles::kHeadSize>;

  SideTiles keys;
  SideTiles queries[2];
  SquareTile<Element, Tiles::kSize> weights;
  SquareTile<Element, Tiles::kSize> d_scores;
};

template <class Element, class Tiles>
class BackwardBlock {
  using Math = mma::Arithmetic<Element>;
  using Storage = BackwardStorage<Element, Tiles>;
  using SideTiles = typename Storage::SideTiles;
  using Scores = typename Tiles::Scores;
  using RoundedScores = warp::Operand<Element, Tiles::kSize>;
  using Gradient = warp::Accumulator<Tiles::kHeadSize>;

 public:
  JAX_ATTN_DEVICE BackwardBlock(const BackwardParams& params, Storage& shared)
      : params_(params), problem_(params.problem), buffers_(params.buffers), shared_(shared) {
    mma::clear(d_key_), mma::clear(d_value_);
    if constexpr (Tiles::kMaySumBias) d_bias_.clear();
  }

  JAX_ATTN_DEVICE void run() {
    Step step = Step::first_of(params_, ptx::block_index());
    if (step.exists(params_)) {
      load(shared_.keys, Side::kKeys, step);
      load(shared_.queries[0], Side::kQueries, step);
    }
#pragma unroll 1
    for (int stage = 0; step.exists(params_); stage = 1 - stage) {
      const Step next = step.next(params_);
      ptx::wait_for_copies();
      ptx::sync_block();
      if (next.exists(params_)) load(shared_.queries[1 - stage], Side::kQueries, next);
      by_queries(step, shared_.queries[stage]);
      ptx::sync_block();
      if (step.left == 0 && next.exists(params_)) load(shared_.keys, Side::kKeys, next);
      by_keys(shared_.queries[stage]);
      if (step.left == 0) {
        store_key_gradients<Element>(params_, sequence_of(step), step.head, warp_first_row(),
                                     d_key_[0], d_value_[0]);
      }
      step = next;
    }
    if constexpr (Tiles::kMaySumBias) {
      if (params_.sums_bias) store_bias_gradient();
    }
  }

 private:
  JAX_ATTN_DEVICE Sequence sequence_of(Step step) const {
    return params_.sequences.at(problem_, step.sequence, Tiles::kSize);
  }

  JAX_ATTN_DEVICE void load(SideTiles& tiles, Side side, Step step) const {
    const auto rows =
        mma::SideRows<Element>::of(problem_, buffers_, sequence_of(step), side, step.head);
    const int first = side == Side::kQueries ? step.tile * Tiles::kSize : 0;
    start_load<Tiles>(tiles.for_scores, rows.for_scores.from(first));
    start_load<Tiles>(tiles.for_weights, rows.for_weights.from(first));
  }

  JAX_ATTN_DEVICE void by_queries(Step step, const SideTiles& queries) {
    const Sequence sequence = sequence_of(step);
    const ScoreTile<Tiles> place{problem_, sequence, step.head,
                                 step.tile * Tiles::kSize + warp_first_row(), 0};
    RowGradient<Element, Scores> softmax(buffers_, place);
    Gradient d_query[1];
    if (sees_any<Tiles>(place)) {
      Scores d_scores[1];
      differentiate(softmax, place, queries, d_scores);
      multiply_with_keys(d_scores[0], d_query);
    } else {
      shared_.weights.write_own_rows({});
      shared_.d_scores.write_own_rows({});
      mma::clear(d_query);
    }
    softmax.store_deltas();
    store_query_gradient<Element>(params_, sequence, step.head, place.first_row, d_query[0]);
  }

  // Gives dS, and leaves P in shared memory.
  JAX_ATTN_DEVICE void differentiate(RowGradient<Element, Scores>& softmax,
                                     const ScoreTile<Tiles>& place, const SideTiles& queries,
                                     Scores (&d_scores)[1]) {
    const int batch = place.sequence.batch;
    Scores weights[1];
    const warp::ElementBits visible = take_logits<Tiles>(
        weights, queries.for_scores, shared_.keys.for_scores, place, problem_.scale(batch));
    softmax.normalise(weights[0], problem_.scale(batch));
    mma::clear(d_scores);
    mma::add_scores<Math>(d_scores, queries.for_weights, warp_first_row(),
                          shared_.keys.for_weights);
    softmax.differentiate(weights[0], d_scores[0], visible, place.template kept<Features>());

    RoundedScores rounded;
    rounded.round_from(weights[0]);
    shared_.weights.write_own_rows(rounded);
    if constexpr (Tiles::kMaySumBias) {
      const float factor = BackwardBuffers::inverse_of(buffers_.template gain_in<Element>(batch));
      d_bias_.for_each(
          [&](float& sum, int row, int column) { sum += d_scores[0].at(row, column) * factor; });
    }
  }

  JAX_ATTN_DEVICE void multiply_with_keys(Scores& d_scores, Gradient (&d_query)[1]) {
    RoundedScores terms[2];
    split_in_two(d_scores, terms);
    shared_.d_scores.write_own_rows(terms[0]);
    mma::clear(d_query);
    mma::add_weighted_rows<Math>(d_query, terms, shared_.keys.for_scores);
  }

  JAX_ATTN_DEVICE void by_keys(const SideTiles& queries) {
    if (warp_first_row() >= problem_.keys) return;
    RoundedScores transposed[1];
    shared_.weights.read_own_columns(transposed[0]);
    mma::add_weighted_rows<Math>(d_value_, transposed, queries.for_weights);
    shared_.d_scores.read_own_columns(transposed[0]);
    mma::add_weighted_rows<Math>(d_key_, transposed, queries.for_scores);
  }

  JAX_ATTN_DEVICE void store_bias_gradient() {
    const BiasGradient& result = buffers_.d_bias;
    const int64_t plane = int64_t{ptx::block_index()} * problem_.queries * problem_.keys;
    d_bias_.for_each([&](float& sum, int row, int column) {
      const int query = warp_first_row() + warp::fragment_row(row);
      const int key = Scores::first_column() + Scores::column_offset(column);
      if (query < problem_.queries && key < problem_.keys)
        ptx::store_global(static_cast<float*>(result.data) + plane + query * problem_.keys + key,
                          sum);
    });
  }

  const BackwardParams& params_;
  const Problem& problem_;
  const BackwardBuffers& buffers_;
  Storage& shared_;
  Gradient d_key_[1];
  Gradient d_value_[1];
  OnlyIf<Tiles::kMaySumBias, Scores> d_bias_;
};

template <class Element, class Tiles>
JAX_ATTN_DEVICE void run_kernel(Backward<Element, Tiles>, const BackwardParams& params) {
  using Storage = BackwardStorage<Element, Tiles>;
  static_assert(sizeof(Storage) == Tiles::kBackwardBytes);
  BackwardBlock<Element, Tiles>(params, ptx::shared_storage<Storage>()).run();
}

}  // namespace jax_attn::sm80::few_keys
