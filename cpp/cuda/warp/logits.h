// From scores to logits: the soft cap, the bias, and the hiding of what a row must not see.
#pragma once

#include <cstdint>

#include "core/softmax.h"
#include "cuda/warp/chunks.h"
#include "cuda/warp/score_tile.h"

namespace jax_attn::warp {

// score -> tanh(score * slope) / slope, where the slope is scale / cap. Returns at once from the
// polynomial if that serves the whole warp.
template <int kCount>
JAX_ATTN_DEVICE void cap_some(float* scores, float slope, float reach) {
  const auto by_polynomial = [=](float score) {
    const float x = score * slope;
    return score * SoftCap::tanh_over_argument(x * x);
  };
  const float limit = SoftCap::kPolynomialLimit * fabsf(reach);
  float largest[2] = {};
#pragma unroll
  for (int i = 0; i < kCount; ++i) largest[i % 2] = ptx::max(largest[i % 2], fabsf(scores[i]));
  if (!ptx::any_lane(ptx::max(largest[0], largest[1]) > limit)) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) scores[i] = by_polynomial(scores[i]);
    return;
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    ptx::pin(scores[i]);  // or the polynomial would be taken before the branch, into more registers
    const float share = ptx::reciprocal(1.0f + ptx::exp2(scores[i] * (2.0f * kLog2E * slope)));
    const float far = ptx::fma(share, -2.0f * reach, reach), near = by_polynomial(scores[i]);
    scores[i] = fabsf(scores[i]) > limit ? far : near;
  }
}

// A few elements at a time, which bounds the registers that the compiler interleaves them in.
template <class Scores>
JAX_ATTN_DEVICE void apply_soft_cap(Scores& scores, float slope) {
  constexpr int kAtOnce = lesser(int{Scores::kSize}, 16);
  static_assert(Scores::kSize % 8 == 0);
  const float reach = ptx::reciprocal(slope);
#pragma unroll
  for (int i = 0; i + kAtOnce <= Scores::kSize; i += kAtOnce) cap_some<kAtOnce>(scores.values + i, slope, reach);
  if constexpr (Scores::kSize % kAtOnce != 0) cap_some<8>(scores.values + Scores::kSize - 8, slope, reach);
}

// One load for each run of a thread's columns, or for each 16 bytes of it.
template <class Stored, class Scores>
struct BiasVectors {
  static constexpr int kLength = lesser(int{Scores::kRun}, int{kChunkElements<Stored>});
  static constexpr int kWords = kLength * sizeof(Stored) / sizeof(uint32_t);

  JAX_ATTN_DEVICE static bool fit(const ScoreTile<Scores, Side::kQueries>& tile) {
    const Interval columns = Interval::of_size(tile.first_column, Scores::kColumns);
    return (tile.problem.bias.shape.columns | tile.first_column) % kLength == 0 &&
           Interval{0, tile.sequence.live(Side::kKeys)}.contains(columns);
  }

  JAX_ATTN_DEVICE static void add(Scores& scores, float scale, const Stored* const (&own)[kThreadRows]) {
#pragma unroll
    for (int i = 0; i < Scores::kSize; i += kLength) {
      const int row = i / kLength % kThreadRows, first = i / kLength / kThreadRows * kLength;
      uint32_t words[kWords];
      ptx::load_global_words(words, own[row] + Scores::column_offset(first));
#pragma unroll
      for (int j = 0; j < kLength; ++j) {
        float& score = scores.at(row, first + j);
        score = ptx::fma(score, scale, unpack<Stored>(words, j));
      }
    }
  }
};

template <class Stored, class Scores, Side kSide>
JAX_ATTN_DEVICE void add_stored_bias(Scores& scores, const ScoreTile<Scores, kSide>& tile, float scale) {
  const Broadcast& shape = tile.problem.bias.shape;
  const int row_stride = kSide == Side::kQueries ? shape.row_stride() : shape.column_stride();
  const int column_stride = kSide == Side::kQueries ? shape.column_stride() : shape.row_stride();
  const Stored* const first = static_cast<const Stored*>(tile.problem.bias.data) +
                              shape.plane_offset(tile.sequence.batch, tile.head) +
                              int64_t{tile.own_first_column()} * column_stride;
  const Stored* const own[] = {first + int64_t{tile.live_row(0)} * row_stride,
                               first + int64_t{tile.live_row(1)} * row_stride};
  if constexpr (kSide == Side::kQueries) {
    using Vectors = BiasVectors<Stored, Scores>;
    if (Vectors::fit(tile)) return Vectors::add(scores, scale, own);
  }
  const uint32_t live = tile.live_columns();
  scores.for_each([&](float& score, int row, int column) {
    const Stored* const element = own[row] + int64_t{column_stride} * Scores::column_offset(column);
    const uint32_t bits = live & (1u << column) ? ptx::load_global_bits(element) : 0;
    score = ptx::fma(score, scale, unpack<Stored>(&bits, 0));
  });
}

// score -> score * scale + bias.
template <class Scores, Side kSide>
JAX_ATTN_DEVICE void add_bias(Scores& scores, const ScoreTile<Scores, kSide>& tile, float scale) {
  const ElementType type = tile.problem.bias.type;
  if (type == ElementType::kBFloat16) return add_stored_bias<BFloat16>(scores, tile, scale);
  if (type == ElementType::kFloat16) return add_stored_bias<Float16>(scores, tile, scale);
  add_stored_bias<float>(scores, tile, scale);
}

// What is left to multiply with, once a score has been capped and has got its bias.
template <bool kGeneral>
JAX_ATTN_DEVICE float remaining_scale(const Problem& problem, float scale) {
  return kGeneral && problem.bias ? 1.0f : scale;
}

// For the forward pass. Afterwards a score times the remaining scale's magnitude is its logit.
// A sign other than 1 is rare, and the caller then has every pattern hide.
template <bool kGeneral, class Scores>
JAX_ATTN_DEVICE void shape_scores(Scores& scores, const ScoreTile<Scores, Side::kQueries>& tile,
                                  const Pattern& pattern, float scale) {
  const Problem& problem = tile.problem;
  if constexpr (kGeneral) {
    if (problem.soft_cap != 0.0f) apply_soft_cap(scores, problem.soft_cap_slope(scale));
    if (problem.bias) add_bias(scores, tile, scale);
  }
  if (!pattern.hides) return;
  const float sign = LogitScale::from(remaining_scale<kGeneral>(problem, scale)).sign;
  if (ptx::any_lane(sign != 1.0f)) scores.scale(sign);
  keep_only(scores, pattern.visible, -kInfinity);
}

// The keys that `rows` all see with a positive scale, and that therefore need no pattern. Rows
// before the first query are never stored, so they do not count.
JAX_ATTN_DEVICE Interval plainly_seen_keys(const Visibility& band, Interval rows, LogitScale scale) {
  const Interval keys = band.seen_by_all(rows.intersect(band.live_rows()));
  if (ptx::any_lane(scale.sign != 1.0f)) return {};
  return {ptx::uniform(keys.begin), ptx::uniform(keys.end)};
}

}  // namespace jax_attn::warp
