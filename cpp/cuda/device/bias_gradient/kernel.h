// The gradient of the bias: a block recomputes the dS that add up to one tile of it.
//
// That is two more products, and still cheaper than adding every dS to memory atomically.
#pragma once

#include "cuda/device/bias_gradient/config.h"
#include "cuda/device/mma/products.h"
#include "cuda/device/mma/side_tiles.h"
#include "cuda/device/scores/softmax_gradient.h"

namespace jax_attn::bias_gradient {

using namespace mma;

using Scores = warp::Accumulator<kBiasTile, 8>;

// No sum here has channels, so one kernel takes heads of any size, a slice at a time.
inline constexpr int kSlice = 32, kStages = 2;

template <class Element>
struct Storage {
  SideTiles<Element, kBiasTile, kSlice, kSlice> queries[kStages];
  SideTiles<Element, kBiasTile, kSlice, kSlice, Scores::kRun> keys[kStages];
};

template <class Math, class Features>
class Block {
  using Element = typename Math::Element;
  using ScoreTile = warp::ScoreTile<Scores, Side::kQueries>;

 public:
  JAX_ATTN_DEVICE Block(const Params& params, Storage<Element>& shared)
      : params_(params),
        shared_(shared),
        tile_(params.problem, params.buffers.d_bias, ptx::block_index()),
        first_row_(warp::index() * warp::kRows) {
    sums_.clear();
    load_bias();
  }

  JAX_ATTN_DEVICE void run() {
    Term next = visible_term_from(tile_.terms.begin);
    if (exists(next)) start_load(next, 0);
#pragma unroll 1
    while (exists(next)) {
      const Term term = next;
      next = visible_term_from(term.index + 1);
      add(term, next);
    }
    store();
  }

 private:
  struct Term {
    int index;
    ScoreCorner corner;
    Sequence sequence;
  };

  // All terms have the same, which is what makes them terms of one sum.
  JAX_ATTN_DEVICE void load_bias() {
    const Problem& problem = params_.problem;
    const ScoreCorner corner = tile_.term(0);
    const Sequence whole{corner.batch, {}, {}, problem.static_visibility()};
    bias_.clear();
    warp::add_bias(
        bias_, ScoreTile{problem, whole, corner.head, corner.query + first_row_, corner.key}, 0.0f);
  }

  JAX_ATTN_DEVICE bool exists(const Term& term) const { return term.index < tile_.terms.end; }

  JAX_ATTN_DEVICE Term visible_term_from(int index) const {
#pragma unroll 1
    for (; index < tile_.terms.end; ++index) {
      const ScoreCorner corner = tile_.term(index);
      const Sequence sequence = params_.problem.sequence(corner.batch);
      const Interval seen =
          sequence.visibility.seen_by_any(Interval::of_size(corner.query, kBiasTile));
      if (!seen.intersect(Interval::of_size(corner.key, kBiasTile)).empty()) {
        return {index, corner, sequence};
      }
    }
    return {index, {}, {}};
  }

  JAX_ATTN_DEVICE void start_load(const Term& term, int first_channel) {
    const auto rows = [&](Side side) {
      return SideRows<Element>::of(params_.problem, params_.buffers, term.sequence, side,
                                   term.corner.head);
    };
    stage_ = 1 - stage_;
    const Visibility& live = term.sequence.visibility;
    const ScoreCorner& corner = term.corner;
    with_raggedness(corner.query + kBiasTile > live.rows || corner.key + kBiasTile > live.columns,
                    [&](auto is_ragged) {
                      constexpr bool kRagged = decltype(is_ragged)::value;
                      LoaderOf<decltype(shared_.queries), kBiasThreads>(rows(Side::kQueries))
                          .template start<kRagged>(shared_.queries[stage_], corner.query,
                                                   first_channel);
                      LoaderOf<decltype(shared_.keys), kBiasThreads>(rows(Side::kKeys))
                          .template start<kRagged>(shared_.keys[stage_], corner.key, first_channel);
                    });
  }

  // The term's first slice is on its way, and the next term's is when this returns.
  JAX_ATTN_DEVICE void add(const Term& term, const Term& next) {
    const Problem& problem = params_.problem;
    const ScoreTile tile{problem, term.sequence, term.corner.head, term.corner.query + first_row_,
                         term.corner.key};
    const warp::QueryStatistics<warp::PerRow> statistics{
        warp::PerRow::read(params_.statistics.normaliser, tile),
        warp::PerRow::read(params_.statistics.delta, tile)};
    const warp::PerRow lse = warp::PerRow::read(params_.buffers.lse, tile);
    const float scale = problem.scale(term.corner.batch);
    const float gain = params_.buffers.template gain_in<Element>(term.corner.batch);
    Scores scores[1], d_weights[1];
    clear(scores);
    clear(d_weights);
#pragma unroll 1
    for (int done = kSlice; done - kSlice < problem.widest_head(); done += kSlice) {
      const auto& queries = shared_.queries[stage_];
      const auto& keys = shared_.keys[stage_];
      ptx::wait_for_copies();
      ptx::sync_block();
      if (done < problem.widest_head()) {
        start_load(term, done);
      } else if (exists(next)) {
        start_load(next, 0);
      }
      add_scores<Math>(scores, queries.for_scores, first_row_, keys.for_scores);
      add_scores<Math>(d_weights, queries.for_weights, first_row_, keys.for_weights);
    }

    const auto add_bias = [&](Scores& own, float factor) {
      own.for_each(
          [&](float& x, int row, int column) { x = ptx::fma(x, factor, bias_.at(row, column)); });
      warp::subtract_log_sum(own, lse);
    };
    warp::softmax_gradient<Features, Scores>(problem, params_.buffers, scale, gain,
                                             tile.template kept<Features>(), statistics,
                                             warp::hook_tile<Features>(
                                                 problem, [&] { return tile; }, add_bias))
        .template differentiate<GradientOf::kLogits>(scores[0], d_weights[0]);
    const Interval unmasked =
        term.sequence.visibility.seen_by_all(Interval::of_size(tile.first_row, warp::kRows));
    if (problem.has_pattern() ||
        !unmasked.contains(Interval::of_size(tile.first_column, kBiasTile))) {
      warp::hide_gradient(tile.template visible<Features>(true), d_weights[0]);
    }
    sums_.for_each([&](float& sum, int row, int column) {
      sum += d_weights[0].at(row, column) * BackwardBuffers::inverse_of(gain);
    });
  }

  JAX_ATTN_DEVICE void store() {
    const ElementType type = params_.buffers.d_bias.type;
    if (type == ElementType::kBFloat16) return store_as<BFloat16>();
    if (type == ElementType::kFloat16) return store_as<Float16>();
    store_as<float>();
  }

  // A run of a thread's columns at once, where the rows of the result allow.
  template <class Stored>
  JAX_ATTN_DEVICE void store_as() {
    const BiasGradient& result = params_.buffers.d_bias;
    const warp::GlobalRows<Stored> corner{static_cast<Stored*>(result.data) + tile_.offset,
                                          result.shape.columns,
                                          {0, tile_.rows},
                                          {0, tile_.columns}};
    const auto target = corner.from(first_row_ + warp::fragment_row(0), Scores::first_column());
    constexpr int kLength = warp::kChunkElements<Stored>;
#pragma unroll
    for (int i = 0; i < Scores::kSize; i += kLength) {
      const int row = i / Scores::kThreadColumns, first = i % Scores::kThreadColumns;
      float values[kLength];
#pragma unroll
      for (int j = 0; j < kLength; ++j) values[j] = sums_.at(row, first + j);
      warp::store_chunk(target.from(8 * row, Scores::column_offset(first)), values);
    }
  }

  const Params& params_;
  Storage<Element>& shared_;
  const BiasGradientTile tile_;
  const int first_row_;
  int stage_ = 0;  // of the last load
  Scores bias_;
  Scores sums_;
};

template <class Math, class Features>
JAX_ATTN_DEVICE void run_kernel(Sum<Math, Features>, const Params& params) {
  Block<Math, Features>(params, ptx::shared_storage<Storage<typename Math::Element>>()).run();
}

}  // namespace jax_attn::bias_gradient
