// Tiles of 64 rows that are spread over a warpgroup's registers, in wgmma's layout.
//
// A thread holds two rows, eight apart. Of every eight columns it holds two adjacent ones, and the
// other three lanes of its quad hold the rest.
#pragma once

#include <cstdint>

#include "core/visibility.h"
#include "cuda/ptx/math.h"
#include "cuda/ptx/wgmma.h"
#include "cuda/sm90/shared_tile.h"
#include "cuda/sm90/warpgroup.h"

namespace jax_attn::sm90 {

inline constexpr int kThreadRows = 2;
inline constexpr int kQuadLanes = 4;

JAX_ATTN_DEVICE int lane_in_quad() { return ptx::thread_index() % kQuadLanes; }

// The row of the tile that is this thread's first (0) or second (1).
JAX_ATTN_DEVICE int tile_row(int row) {
  return warp_in_group() * kWarpRows + lane_index() / kQuadLanes + row * 8;
}

// The column of the tile that is this thread's `column`-th.
JAX_ATTN_DEVICE int tile_column(int column) {
  return column / 2 * 8 + lane_in_quad() * 2 + column % 2;
}

template <int kColumns>
struct Accumulator {
  static constexpr int kThreadColumns = kColumns / kQuadLanes;
  static constexpr int kSize = kThreadRows * kThreadColumns;

  float values[kSize];

  JAX_ATTN_DEVICE float& at(int row, int column) { return values[index(row, column)]; }
  JAX_ATTN_DEVICE float at(int row, int column) const { return values[index(row, column)]; }

  // Calls `visit(value, row, column)` with this thread's own row and column numbers.
  template <class Visit>
  JAX_ATTN_DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) visit(values[i], i / 2 % 2, i / 4 * 2 + i % 2);
  }

  JAX_ATTN_DEVICE void clear() {
    for_each([](float& value, int, int) { value = 0.0f; });
  }

  JAX_ATTN_DEVICE void scale(float factor) {
    for_each([=](float& value, int, int) { value *= factor; });
  }

  JAX_ATTN_DEVICE void scale_rows(const float (&factors)[kThreadRows]) {
    for_each([&](float& value, int row, int) { value *= factors[row]; });
  }

  JAX_ATTN_DEVICE void pin() {
    for_each([](float& value, int, int) { ptx::pin(value); });
  }

 private:
  JAX_ATTN_DEVICE static int index(int row, int column) {
    return column / 2 * 4 + row * 2 + column % 2;
  }
};

// 16-bit elements, ready to be the left side of a product: four registers for every 16 columns.
template <class Element, int kColumns>
struct RegisterOperand {
  static constexpr int kSteps = kColumns / kStepDepth;

  uint32_t pairs[kSteps][4];

  // An accumulator's layout is an operand's, so rounding needs no exchange between threads.
  JAX_ATTN_DEVICE void round_from(const Accumulator<kColumns>& source) {
#pragma unroll
    for (int i = 0; i < kSteps * 4; ++i) {
      pairs[i / 4][i % 4] = ptx::pack<Element>(source.values[2 * i], source.values[2 * i + 1]);
    }
  }

  template <class Tile>
  JAX_ATTN_DEVICE void load(const Tile& tile, int first_row) {
    const int row = first_row + warp_in_group() * kWarpRows + lane_index() % 16;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int column = step * kStepDepth + lane_index() / 16 * kChunkColumns;
      ptx::load_matrices(pairs[step], tile.chunk_address(row, column));
    }
  }

  // Writes element (r, c) to (first_row + c, first_column + r) of the tile.
  template <class Tile>
  JAX_ATTN_DEVICE void store_transposed(Tile& tile, int first_row, int first_column) const {
    const int row = first_row + lane_index() / 16 * 8 + lane_index() % 8;
    const int column = first_column + warp_in_group() * kWarpRows + (lane_index() & 8);
    const uint32_t address = tile.chunk_address(row, column);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      ptx::store_matrices_transposed(address + step * kStepDepth * kPanelRowBytes, pairs[step]);
    }
  }

  JAX_ATTN_DEVICE void pin() {
#pragma unroll
    for (int i = 0; i < kSteps * 4; ++i) ptx::pin(pairs[i / 4][i % 4]);
  }
};

// One bit for each of this thread's columns that lies before `limit`.
template <int kColumns>
JAX_ATTN_DEVICE uint64_t columns_before(int limit) {
  static_assert(Accumulator<kColumns>::kThreadColumns < 64, "a thread's columns fit one mask");
  const int bounded = clamp(limit, 0, kColumns);
  const int count = bounded / 8 * 2 + clamp(bounded % 8 - tile_column(0), 0, 2);
  return (uint64_t{1} << count) - 1;
}

// Replaces what a row cannot see. The tile's corner is (first_row, first_column) of `visibility`.
// Bit masks cost about one instruction an element, where two comparisons would cost three.
template <int kColumns>
JAX_ATTN_DEVICE void mask(Accumulator<kColumns>& tile, Visibility visibility, int first_row,
                          int first_column, float hidden_value) {
  uint64_t visible[kThreadRows];
#pragma unroll
  for (int row = 0; row < kThreadRows; ++row) {
    const Interval seen = visibility.seen_by(first_row + tile_row(row)).relative_to(first_column);
    visible[row] = columns_before<kColumns>(seen.end) & ~columns_before<kColumns>(seen.begin);
  }
  tile.for_each([&](float& value, int row, int column) {
    const uint32_t word = visible[row] >> (column / 32 * 32);
    if (!(word & (1u << column % 32))) value = hidden_value;
  });
}

}  // namespace jax_attn::sm90
