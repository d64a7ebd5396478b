// Moves a warpgroup's 64 rows of 16-bit elements between its registers and a shared tile.
#pragma once

#include <cstdint>

#include "cuda/device/sm90/warpgroup.h"
#include "cuda/device/tma/shared_tile.h"

namespace jax_attn::sm90 {

using warp::Accumulator;
using warp::Operand;

template <class Element, int kColumns, class Tile>
JAX_ATTN_DEVICE void load(Operand<Element, kColumns>& operand, const Tile& tile, int first_row) {
  const int row = first_row + warp_first_row() + warp::lane() % 16;
#pragma unroll
  for (int step = 0; step < kColumns / kStepDepth; ++step) {
    const int column = step * kStepDepth + warp::lane() / 16 * kChunkColumns;
    ptx::load_matrices(operand.registers[step], tile.chunk_address(row, column));
  }
}

// For the two below: this lane's row of the first 16 x 16 elements.
template <class Tile>
JAX_ATTN_DEVICE uint32_t transposed_address(const Tile& tile, int first_row, int first_column) {
  const int row = first_row + warp::lane() / 16 * 8 + warp::lane() % 8;
  return tile.chunk_address(row, first_column + warp_first_row() + (warp::lane() & 8));
}

// Writes element (r, c) to (first_row + c, first_column + r) of the tile.
template <class Element, int kColumns, class Tile>
JAX_ATTN_DEVICE void store_transposed(const Operand<Element, kColumns>& operand, Tile& tile,
                                      int first_row, int first_column) {
  const uint32_t address = transposed_address(tile, first_row, first_column);
#pragma unroll
  for (int step = 0; step < kColumns / kStepDepth; ++step) {
    ptx::store_matrices_transposed(address + step * kStepDepth * kPanelRowBytes,
                                   operand.registers[step]);
  }
}

// Reads element (r, c) from (c, r) of the tile.
template <class Element, int kColumns, class Tile>
JAX_ATTN_DEVICE void load_transposed(Operand<Element, kColumns>& operand, const Tile& tile) {
  const uint32_t address = transposed_address(tile, 0, 0);
#pragma unroll
  for (int step = 0; step < kColumns / kStepDepth; ++step)
    ptx::load_matrices_transposed(operand.registers[step],
                                  address + step * kStepDepth * kPanelRowBytes);
}

}  // namespace jax_attn::sm90
