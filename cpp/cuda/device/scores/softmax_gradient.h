// The softmax in the backward pass, for scores that have either side for rows.
//
//   P  = exp(logit - lse)
//   dS = P * (dP * kept * gain - delta) * slope
//
// The gain is dropout's, times the one that keeps dS in float16's range. Delta has the second too.
// The slope is that of the score hook, and 1 without a nonlinear mod.
#pragma once

#include <type_traits>

#include "core/buffers.h"
#include "cuda/device/scores/hook.h"
#include "cuda/device/warp/local_array.h"
#include "cuda/device/warp/per_query.h"

namespace jax_attn::warp {

template <class PerQuery>
struct QueryStatistics {
  PerQuery normaliser;
  PerQuery delta;
};

// Where logits may be far, the normaliser is only the log-sum-exp's remainder, and the rest goes
// first.
template <class Scores, class Loaded>
JAX_ATTN_DEVICE void subtract_log_sum(Scores& logits, const Loaded& lse) {
  logits.for_each([&](float& logit, int row, int column) {
    logit -= RowStatistics::far_reference(lse.at(row, column));
  });
}

// The same, straight from global memory.
template <class Scores, Side kSide>
JAX_ATTN_DEVICE void subtract_log_sum(Scores& logits, const ScoreTile<Scores, kSide>& tile,
                                      const float* lse) {
  if constexpr (kSide == Side::kQueries) {
    subtract_log_sum(logits, PerRow::read(lse, tile));
  } else {
    ColumnValues<Scores::kThreadColumns> loaded;
    tile.load_columns(lse + tile.problem.row_offset(tile.sequence, tile.head), loaded.own);
    subtract_log_sum(logits, loaded);
  }
}

template <class Scores, Side kSide>
JAX_ATTN_DEVICE void add_bias_less_log_sum(Scores& scores, const ScoreTile<Scores, kSide>& tile,
                                           float scale, const float* lse) {
  add_bias(scores, tile, scale);
  subtract_log_sum(scores, tile, lse);
}

// What a kernel does in the course of SoftmaxGradient. These are for products that have finished,
// and for scores that are hidden afterwards, by `hide_gradient`.
struct FinishedProducts {
  static constexpr bool kLoadBeforeWaiting = false;

  JAX_ATTN_DEVICE void finish_scores() const {}
  JAX_ATTN_DEVICE void finish_weight_gradient() const {}

  template <class... Tiles>
  JAX_ATTN_DEVICE void hide(Tiles&...) const {}
};

template <class... Tiles>
JAX_ATTN_DEVICE void hide_gradient(ElementBits visible, Tiles&... tiles) {
  (keep_only(tiles, visible, 0.0f), ...);
}

// For a kernel that needs no SlopeSums.
struct IgnoreSlopeTerms {};

// `Tile` is a HookTile, whose `add_bias` also subtracts the log-sum-exp.
template <class Features, class Scores, class PerQuery, class Products, class Tile>
struct SoftmaxGradient {
  using Hook = ScoreHook<Features>;

  const Problem& problem;
  float scale;
  float range_gain;
  ElementBits kept;  // by dropout
  QueryStatistics<PerQuery> statistics;
  Products products;
  Tile tile;
  const float* far_log_sums;  // with a score function, unless no row of the call is far

  // Turns the scores into P, less what dropout removed and without its gain, and dP into dS.
  // With a nonlinear mod, `slope_terms` gets each element's terms of the SlopeSums.
  template <GradientOf kOf = GradientOf::kScaledScores, class SlopeTerms = IgnoreSlopeTerms>
  JAX_ATTN_DEVICE void differentiate(Scores& scores, Scores& d_weights,
                                     SlopeTerms slope_terms = {}) const {
    if constexpr (Hook::kMayBeNonlinear) {
      differentiate_with_slope<kOf>(scores, d_weights, slope_terms);
    } else if constexpr (Features::may_have(kDropout)) {
      exponentiate(scores);
      drop_and_weigh(d_weights, scores);
    } else {
      exponentiate(scores);
      weigh(d_weights, scores);
    }
  }

  // Without a slope, P needs nothing of dP.
  JAX_ATTN_DEVICE void exponentiate(Scores& scores) const {
    const auto normaliser = load_beside(statistics.normaliser, [&] { products.finish_scores(); });
    to_weights(scores, normaliser);
    products.hide(scores);
    scores.pin();
  }

  // P may have been rounded.
  template <class Weights>
  JAX_ATTN_DEVICE void weigh(Scores& d_weights, const Weights& weights) const {
    const auto delta = finish_weight_gradient();
    d_weights.for_each([&](float& value, int row, int column) {
      value = weights.at(row, column) * (value * range_gain - delta.at(row, column));
    });
  }

 private:
  // Its slope needs the score, so it is applied only when that is taken.
  static constexpr bool kHasNonlinearFunction = Features::may_have(kNonlinearFunction);

  // What an element's slope is derived from.
  JAX_ATTN_DEVICE float slope_source(const Scores& scores, int row, int column) const {
    if constexpr (kHasNonlinearFunction) {
      return tile.function.slope(row, column, scores.at(row, column) * scale);
    } else {
      return scores.at(row, column);
    }
  }

  JAX_ATTN_DEVICE float slope_from(float source) const {
    return kHasNonlinearFunction ? source : Hook::slope(problem, source);
  }

  JAX_ATTN_DEVICE float gain() const {
    return Features::may_have(kDropout) ? problem.dropout.gain * range_gain : range_gain;
  }

  // Tests each bit once.
  JAX_ATTN_DEVICE void drop_and_weigh(Scores& d_weights, Scores& weights) const {
    const auto delta = finish_weight_gradient();
    weights.for_each([&](float& weight, int row, int column) {
      const float from_delta = weight * delta.at(row, column);
      if (!kept.has(row, column)) weight = 0.0f;
      float& value = d_weights.at(row, column);
      value = ptx::fma(weight * gain(), value, -from_delta);
    });
  }

  template <GradientOf kOf, class SlopeTerms>
  JAX_ATTN_DEVICE void differentiate_with_slope(Scores& scores, Scores& d_weights,
                                                SlopeTerms slope_terms) const {
    products.finish_scores();
    if constexpr (!kHasNonlinearFunction)
      Hook::template apply<ModKind::kNonlinear>(tile, scores, scale);
    const auto delta = finish_weight_gradient();
    if (Features::has_dropout(problem)) keep_only(d_weights, kept, 0.0f);
    d_weights.for_each(
        [&](float& value, int row, int column) { value = value * gain() - delta.at(row, column); });
    if constexpr (std::is_same_v<SlopeTerms, IgnoreSlopeTerms>) {
      weigh_with_slope<kOf>(scores, d_weights);
    } else if constexpr (Features::may_have(kBias | kDropout | kNonlinearFunction)) {
      weigh_with_slope_terms</*kIsMasked=*/true>(scores, d_weights, slope_terms);
      if (Hook::is_nonlinear(problem)) slope_terms.finish();
    } else {
      // Most tiles need no mask, and a copy of the loop without its tests saves 5% of a step.
      if (products.needs_mask) {
        weigh_with_slope_terms</*kIsMasked=*/true>(scores, d_weights, slope_terms);
        products.hide(scores, d_weights);
      } else {
        weigh_with_slope_terms</*kIsMasked=*/false>(scores, d_weights, slope_terms);
      }
      return slope_terms.finish();
    }
    if (Features::has_dropout(problem)) keep_only(scores, kept, 0.0f);
    products.hide(scores, d_weights);
  }

  // The slope goes into dP while the mod's results are there, so that no third tile is held.
  template <GradientOf kOf>
  JAX_ATTN_DEVICE void weigh_with_slope(Scores& scores, Scores& d_weights) const {
    if (Hook::is_nonlinear(problem) && kOf == GradientOf::kScaledScores) {
      d_weights.for_each([&](float& value, int row, int column) {
        value *= slope_from(slope_source(scores, row, column));
      });
    }
    to_weights(scores, statistics.normaliser.template load<Scores>());
    d_weights.for_each([&](float& value, int row, int column) { value *= scores.at(row, column); });
  }

  // A bias takes the registers that the copy of the mod's results would need.
  template <bool kIsMasked, class SlopeTerms>
  JAX_ATTN_DEVICE void weigh_with_slope_terms(Scores& scores, Scores& d_weights,
                                              SlopeTerms& slope_terms) const {
    std::conditional_t<Features::may_have(kBias), LocalArray<Scores::kSize>, float[Scores::kSize]>
        copy;
    const auto& results = copy;
    if (Hook::is_nonlinear(problem)) {
      scores.for_each([&](float, int row, int column) {
        copy[column * kThreadRows + row] = slope_source(scores, row, column);
      });
    }
    to_weights(scores, statistics.normaliser.template load<Scores>());
    d_weights.for_each([&](float& value, int row, int column) { value *= scores.at(row, column); });
    if (!Hook::is_nonlinear(problem)) return;
    d_weights.for_each([&](float& value, int row, int column) {
      const float slope = slope_from(results[column * kThreadRows + row]), unsloped = value;
      value *= slope;
      slope_terms.template add<kIsMasked>(row, column,
                                          {unsloped - value, scores.at(row, column) * slope});
    });
  }

  template <class Loaded>
  JAX_ATTN_DEVICE void to_weights(Scores& scores, const Loaded& normaliser) const {
    if constexpr (kHasNonlinearFunction)
      Hook::template apply<ModKind::kNonlinear>(tile, scores, scale);
    Hook::template apply<ModKind::kAdditive>(tile, scores, scale);
    if constexpr (Features::may_have(kScoreFunction)) {
      if (ptx::any_lane(far_log_sums != nullptr))
        subtract_log_sum(scores, tile.place(), far_log_sums);
    }
    const float factor = Hook::factor(problem, scale) * kLog2E;
    scores.for_each([&](float& value, int row, int column) {
      value = ptx::exp2(ptx::fma(value, factor, -normaliser.at(row, column)));
    });
  }

  // Returns the deltas.
  JAX_ATTN_DEVICE auto finish_weight_gradient() const {
    return load_beside(statistics.delta, [&] { products.finish_weight_gradient(); });
  }

  // Loads queue behind wgmma's own reads of shared memory, so they go first if registers allow.
  template <class Finish>
  JAX_ATTN_DEVICE static auto load_beside(const PerQuery& statistic, Finish finish) {
    if constexpr (!Products::kLoadBeforeWaiting) finish();
    const auto loaded = statistic.template load<Scores>();
    if constexpr (Products::kLoadBeforeWaiting) finish();
    return loaded;
  }
};

template <class Features, class Scores, class PerQuery, class Tile,
          class Products = FinishedProducts>
JAX_ATTN_DEVICE auto softmax_gradient(const Problem& problem, const BackwardBuffers& buffers,
                                      float scale, float range_gain, ElementBits kept,
                                      const QueryStatistics<PerQuery>& statistics, Tile tile,
                                      Products products = {}) {
  const bool is_far = Features::may_have(kScoreFunction) && buffers.uses_remainders();
  return SoftmaxGradient<Features, Scores, PerQuery, Products, Tile>{
      problem, scale, range_gain, kept, statistics, products, tile, is_far ? buffers.lse : nullptr};
}

}  // namespace jax_attn::warp
