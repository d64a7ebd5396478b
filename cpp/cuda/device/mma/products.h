// A warp's two kinds of matrix product, over several fragments that share the right side's loads.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/device/mma/shared_tile.h"
#include "cuda/device/ptx/mma.h"

namespace jax_attn::mma {

// Four registers of a product's side, as the tensor cores are to get them.
template <class Math>
struct Factor {
  uint32_t high[4];
  uint32_t low[4];  // what rounding to TF32 lost; used only if the arithmetic is split

  JAX_ATTN_DEVICE void set(const uint32_t (&raw)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      high[i] = std::is_same_v<typename Math::Element, float> ? ptx::round_to_tf32(raw[i]) : raw[i];
      if constexpr (Math::kSplit) {
        low[i] =
            ptx::round_to_tf32(ptx::bits_of(ptx::float_from(raw[i]) - ptx::float_from(high[i])));
      }
    }
  }

  JAX_ATTN_DEVICE void load(uint32_t address) {
    uint32_t raw[4];
    ptx::load_matrices(raw, address);
    set(raw);
  }
};

// One register of a Factor.
struct Term {
  uint32_t high;
  uint32_t low;
};

template <class Math>
JAX_ATTN_DEVICE Term term(const Factor<Math>& factor, int index) {
  return {factor.high[index], Math::kSplit ? factor.low[index] : 0};
}

// Adds one 16 x 8 product to two of a thread's columns.
template <class Math, class Sums>
JAX_ATTN_DEVICE void multiply_add(Sums& sums, int left, int right, const Factor<Math>& a, Term b0,
                                  Term b1) {
  float* const targets[] = {&sums.at(0, left), &sums.at(0, right), &sums.at(1, left),
                            &sums.at(1, right)};
  float d[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) d[i] = Math::kSplit ? 0.0f : *targets[i];
  if constexpr (Math::kSplit) {
    ptx::mma<float>(d, a.low, b0.high, b1.high);
    ptx::mma<float>(d, a.high, b0.low, b1.low);
  }
  ptx::mma<typename Math::Element>(d, a.high, b0.high, b1.high);
  // Tensor cores truncate their sums, so full precision adds up outside them.
#pragma unroll
  for (int i = 0; i < 4; ++i) *targets[i] = Math::kSplit ? *targets[i] + d[i] : d[i];
}

// scores += (the rows of `held` from `first_row`) * (the rows of `streamed`)'
template <class Math, class Scores, int kFragments, class Held, class Streamed>
JAX_ATTN_DEVICE void add_scores(Scores (&scores)[kFragments], const Held& held, int first_row,
                                const Streamed& streamed) {
  const uint32_t lane = held_lane();
  const auto left = held.cursor(first_row + lane % 16, lane / 16);
  const auto right = streamed.cursor(lane / 16 * 8 + lane % 8, lane / 8 % 2);
#pragma unroll
  for (int chunk = 0; chunk < Held::kChunks; chunk += 2) {
    Factor<Math> a[kFragments], b;
#pragma unroll
    for (int i = 0; i < kFragments; ++i) a[i].load(left.at(i * warp::kRows, chunk));
#pragma unroll
    for (int column = 0; column < Scores::kThreadColumns; column += 4) {
      b.load(right.at(column * warp::kQuadLanes, chunk));
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        multiply_add(scores[i], column, column + 1, a[i], term(b, 0), term(b, 1));
        multiply_add(scores[i], column + 2, column + 3, a[i], term(b, 2), term(b, 3));
      }
    }
  }
}

// A weighted sum of rows. ldmatrix cannot transpose float32, so there a lane reads four channels
// at once for four products, and ends up with runs of eight.
template <class Element, int kChannels>
using WeightedSum = warp::Accumulator<kChannels, std::is_same_v<Element, float> ? 8 : 2>;

// Adds the 16 rows from `depth`.
template <class Math, class Sums, int kSums, int kFragments, class Tile>
JAX_ATTN_DEVICE void add_paired_rows(Sums (&sums)[kSums], const Factor<Math> (&a)[kFragments],
                                     const Tile& tile, int first_chunk, int depth) {
  const uint32_t lane = held_lane();
  const auto right = tile.cursor(lane % 16, first_chunk + lane / 16);
#pragma unroll
  for (int column = 0; column < Sums::kThreadColumns; column += 4) {
    Factor<Math> b;
    ptx::load_matrices_transposed(b.high, right.at(depth, column / 2));
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      multiply_add(sums[i % kSums], column, column + 1, a[i], term(b, 0), term(b, 1));
      multiply_add(sums[i % kSums], column + 2, column + 3, a[i], term(b, 2), term(b, 3));
    }
  }
}

// Adds the 8 rows from `depth`. A thread's two terms of the sum are the rows that it has weights
// for.
template <class Math, class Sums, int kFragments, class Tile>
JAX_ATTN_DEVICE void add_float_rows(Sums (&sums)[kFragments], const Factor<Math> (&a)[kFragments],
                                    const Tile& tile, int first_chunk, int depth) {
#pragma unroll
  for (int first = 0; first < Sums::kThreadColumns; first += Sums::kRun) {
    Factor<Math> rows[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const auto right = tile.cursor(held_lane() % 4 * 2 + row, first_chunk + held_lane() / 4);
      uint32_t raw[4];
      ptx::load_shared_words(raw, right.at(depth, first));
      rows[row].set(raw);
    }
#pragma unroll
    for (int i = 0; i < 4 * kFragments; ++i) {
      const int channel = i / kFragments, fragment = i % kFragments;
      multiply_add(sums[fragment], first + channel, first + channel + 4, a[fragment],
                   term(rows[0], channel), term(rows[1], channel));
    }
  }
}

// sums += weights * (the channels of `tile` from `first_channel`, which begins a panel)
//
// Each fragment of weights has a sum of its own or, in 16 bits, they may all add to a single one.
template <class Math, class Sums, int kSums, int kFragments, class Weights, class Tile>
JAX_ATTN_DEVICE void add_weighted_rows(Sums (&sums)[kSums], const Weights (&weights)[kFragments],
                                       const Tile& tile, int first_channel = 0) {
  const int first_chunk = first_channel / warp::kChunkElements<typename Math::Element>;
#pragma unroll
  for (int step = 0; step < Weights::kSteps; ++step) {
    Factor<Math> a[kFragments];
#pragma unroll
    for (int i = 0; i < kFragments; ++i) a[i].set(weights[i].registers[step]);
    if constexpr (Weights::kPaired) {
      add_paired_rows(sums, a, tile, first_chunk, step * Weights::kStepDepth);
    } else {
      add_float_rows(sums, a, tile, first_chunk, step * Weights::kStepDepth);
    }
  }
}

template <class Accumulator, int kFragments>
JAX_ATTN_DEVICE void clear(Accumulator (&fragments)[kFragments]) {
#pragma unroll
  for (int i = 0; i < kFragments; ++i) fragments[i].clear();
}

}  // namespace jax_attn::mma
