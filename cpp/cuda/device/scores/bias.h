// score -> score * scale + bias, for a bias of any shape and type, mostly straight from global
// memory.
#pragma once

#include <cstdint>

#include "cuda/device/scores/score_tile.h"
#include "cuda/device/warp/chunks.h"

namespace jax_attn::warp {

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

  JAX_ATTN_DEVICE static void add(Scores& scores, float scale,
                                  const Stored* const (&own)[kThreadRows]) {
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
JAX_ATTN_DEVICE void add_stored_bias(Scores& scores, const ScoreTile<Scores, kSide>& tile,
                                     float scale) {
  const Broadcast& shape = tile.problem.bias.shape;
  const int row_stride = kSide == Side::kQueries ? shape.row_stride() : shape.column_stride();
  const int column_stride = kSide == Side::kQueries ? shape.column_stride() : shape.row_stride();
  const Stored* const first = static_cast<const Stored*>(tile.problem.bias.data) +
                              shape.plane_offset(tile.sequence.batch, tile.head) +
                              int64_t{tile.own_first_column()} * column_stride;
  const Stored* own[] = {first + int64_t{tile.live_row(0)} * row_stride,
                         first + int64_t{tile.live_row(1)} * row_stride};
  if constexpr (kSide == Side::kQueries) {
    using Vectors = BiasVectors<Stored, Scores>;
    if (Vectors::fit(tile)) return Vectors::add(scores, scale, own);
  }
  ptx::pin(own[0]), ptx::pin(own[1]);
  const uint32_t live = tile.live_columns();
  scores.for_each([&](float& score, int row, int column) {
    const Stored* const element = own[row] + int64_t{column_stride} * Scores::column_offset(column);
    const uint32_t bits = live & (1u << column) ? ptx::load_global_bits(element) : 0;
    score = ptx::fma(score, scale, unpack<Stored>(&bits, 0));
  });
}

template <class Scores, Side kSide>
JAX_ATTN_DEVICE void add_bias(Scores& scores, const ScoreTile<Scores, kSide>& tile, float scale) {
  const ElementType type = tile.problem.bias.type;
  if (type == ElementType::kBFloat16) return add_stored_bias<BFloat16>(scores, tile, scale);
  if (type == ElementType::kFloat16) return add_stored_bias<Float16>(scores, tile, scale);
  add_stored_bias<float>(scores, tile, scale);
}

// The same for one that is in registers already.
template <class Scores, class Element>
JAX_ATTN_DEVICE void add_bias(Scores& scores, const Operand<Element, Scores::kColumns>& bias,
                              float scale) {
  scores.for_each([&](float& score, int row, int column) {
    score = ptx::fma(score, scale, bias.at(row, column));
  });
}

}  // namespace jax_attn::warp
