// Writes accumulators straight from registers to global memory.
//
// A TMA store would need a staging tile, and cannot start at the negative row where a ragged tile
// does. This way the shared memory is free for the next tile's loads while a result is written.
#pragma once

#include <cstdint>

#include "core/problem.h"
#include "cuda/ptx/memory.h"
#include "cuda/sm90/register_tile.h"

namespace jax_attn::sm90 {

// The part of one head that a warpgroup's tile covers. It may overhang the array on any side.
template <class T>
struct GlobalRows {
  T* data;
  Layout layout;
  int batch;
  int head;
  int first_row;
  int first_column = 0;

  JAX_ATTN_DEVICE bool has(int row, int column) const {
    return Interval{0, layout.length}.contains(first_row + row) &&
           first_column + column < layout.head_size;
  }

  JAX_ATTN_DEVICE T* at(int row, int column) const {
    return data + layout.offset(batch, first_row + row, head) + first_column + column;
  }
};

// Exchanges `high` of the lanes that lack `lane_bit` with `low` of the lanes that have it.
JAX_ATTN_DEVICE void exchange(uint32_t& low, uint32_t& high, int lane_bit) {
  const bool upper = ptx::thread_index() & lane_bit;
  const uint32_t received = ptx::shuffle_xor(upper ? low : high, lane_bit);
  low = upper ? received : low;
  high = upper ? high : received;
}

// Each lane gives its pair from four chunks, and gets one whole chunk.
JAX_ATTN_DEVICE uint4 transpose_in_quad(uint4 pairs) {
  exchange(pairs.x, pairs.y, 1);
  exchange(pairs.z, pairs.w, 1);
  exchange(pairs.x, pairs.z, 2);
  exchange(pairs.y, pairs.w, 2);
  return pairs;
}

template <class Element, int kColumns>
JAX_ATTN_DEVICE void store(const GlobalRows<Element>& target, const Accumulator<kColumns>& tile) {
  constexpr int kQuadColumns = kQuadLanes * kChunkColumns;
#pragma unroll
  for (int row = 0; row < kThreadRows; ++row) {
    const int own_column = lane_in_quad() * kChunkColumns;
    Element* const own_chunk = target.at(tile_row(row), own_column);
#pragma unroll
    for (int first = 0; first < kColumns; first += kQuadColumns) {
      const auto pair = [&](int chunk) {
        const int column = first / kQuadLanes + 2 * chunk;
        return ptx::pack<Element>(tile.at(row, column), tile.at(row, column + 1));
      };
      const uint4 chunk = transpose_in_quad({pair(0), pair(1), pair(2), pair(3)});
      if (target.has(tile_row(row), first + own_column)) {
        ptx::store_global(reinterpret_cast<uint4*>(own_chunk + first), chunk);
      }
    }
  }
}

template <int kColumns>
JAX_ATTN_DEVICE void add(const GlobalRows<float>& target, const Accumulator<kColumns>& tile) {
#pragma unroll
  for (int row = 0; row < kThreadRows; ++row) {
    if (!target.has(tile_row(row), 0)) continue;
    float* const own_pair = target.at(tile_row(row), tile_column(0));
#pragma unroll
    for (int column = 0; column < tile.kThreadColumns; column += 2) {
      if (target.has(tile_row(row), column * kQuadLanes)) {
        ptx::reduce_add(reinterpret_cast<float2*>(own_pair + column * kQuadLanes),
                        {tile.at(row, column), tile.at(row, column + 1)});
      }
    }
  }
}

}  // namespace jax_attn::sm90
