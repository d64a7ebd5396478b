// Moves rows straight between registers and global memory.
//
// A TMA store would need a staging tile, and cannot start at the negative row where a ragged tile
// does. This way the shared memory is free for the next tile's loads while a result is written.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/problem.h"
#include "cuda/device/ptx/memory.h"
#include "cuda/device/warp/chunks.h"
#include "cuda/device/warp/fragment.h"

namespace jax_attn::warp {

// One head of one sequence of an array, seen from a tile's corner. The tile may overhang it.
template <class T>
struct GlobalRows {
  T* corner;
  int row_stride;
  Interval rows;  // that exist
  Interval columns;

  template <class Untyped>
  JAX_ATTN_DEVICE static GlobalRows of(Untyped* data, Layout layout, int batch, int head,
                                       Interval extent) {
    return {static_cast<T*>(data) + layout.offset(batch, extent.begin, head),
            layout.heads * layout.head_size,
            {0, extent.size()},
            {0, layout.head_size}};
  }

  JAX_ATTN_DEVICE GlobalRows from(int row, int column = 0) const {
    return {at(row, column), row_stride, rows.relative_to(row), columns.relative_to(column)};
  }

  // Only a tile of the bias can begin before the first column.
  JAX_ATTN_DEVICE bool has(int row, int column) const {
    return rows.contains(row) && column < columns.end;
  }
  JAX_ATTN_DEVICE T* at(int row, int column) const {
    return corner + int64_t{row} * row_stride + column;
  }
};

// The live rows of one head of an input.
template <class Element>
JAX_ATTN_DEVICE GlobalRows<const Element> input_rows(const void* data, Layout layout,
                                                     const Sequence& sequence, Side side,
                                                     int head) {
  const Interval live = Interval::of_size(sequence.extent(side).begin, sequence.live(side));
  return GlobalRows<const Element>::of(data, layout, sequence.input_entry(side), head, live);
}

// Zeros where the array has none.
template <int kCount, class Element>
JAX_ATTN_DEVICE Run<Element, kCount> load_run(const GlobalRows<const Element>& source, int row,
                                              int column) {
  return source.has(row, column) ? Run<Element, kCount>::at(source.at(row, column))
                                 : Run<Element, kCount>{};
}

template <class Element>
JAX_ATTN_DEVICE void store_pair(Element* target, float first, float second) {
  if constexpr (std::is_same_v<Element, float>) {
    ptx::store_global(reinterpret_cast<float2*>(target), float2{first, second});
  } else {
    ptx::store_global(reinterpret_cast<uint32_t*>(target), ptx::pack<Element>(first, second));
  }
}

// Writes this thread's channels of one row. A factor of 0 gives zeros, even from NaN.
template <class T, class Out>
JAX_ATTN_DEVICE void store_row(T* target, int channels, const Out& out, int row, float factor) {
  T* own = target + Out::first_column();
  ptx::pin(own);
#pragma unroll
  for (int column = 0; column < Out::kThreadColumns; column += 2) {
    float pair[] = {out.at(row, column) * factor, out.at(row, column + 1) * factor};
    if (factor == 0.0f) pair[0] = pair[1] = 0.0f;
    ptx::pin(pair[0]), ptx::pin(pair[1]);  // or each store would get a branch of its own
    if (Out::column_offset(column) < channels - Out::first_column()) {
      store_pair(own + Out::column_offset(column), pair[0], pair[1]);
    }
  }
}

// Rounds a chunk's worth of values, and writes those that exist from the corner of `target` on.
// Its rows need not be aligned, but its corner's column must begin a chunk.
template <class Element>
JAX_ATTN_DEVICE void store_chunk(const GlobalRows<Element>& target,
                                 const float (&values)[kChunkElements<Element>]) {
  constexpr int kPerWord = sizeof(uint32_t) / sizeof(Element);
  using Bits = std::conditional_t<kPerWord == 1, uint32_t, uint16_t>;
  uint32_t words[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (kPerWord == 1) {
      words[i] = ptx::bits_of(values[i]);
    } else {
      words[i] = ptx::pack<Element>(values[2 * i], values[2 * i + 1]);
    }
  }
  if (!target.has(0, 0)) return;
  if (target.row_stride % kChunkElements<Element> == 0) {
    return ptx::store_global(reinterpret_cast<uint4*>(target.corner),
                             uint4{words[0], words[1], words[2], words[3]});
  }
#pragma unroll
  for (int i = 0; i < kChunkElements<Element>; ++i) {
    const Bits bits = words[i / kPerWord] >> i % kPerWord * 16;
    if (i < target.columns.end) ptx::store_global(reinterpret_cast<Bits*>(target.corner) + i, bits);
  }
}

// Each lane of a quad has a pair of every chunk of its two rows. They take four chunks at a time
// and deal them out whole, as short sequences are bound by how many stores their results take.
template <class Element, int kColumns>
JAX_ATTN_DEVICE void store(const GlobalRows<Element>& target, const Accumulator<kColumns>& tile) {
  constexpr int kChunk = kChunkElements<Element>, kRowChunks = kColumns / kChunk;
  const int lane = lane_in_quad();
  GlobalRows<Element> own = target.from(fragment_row(0), lane * kChunk);
  ptx::pin(own.corner);
#pragma unroll
  for (int first = 0; first < kThreadRows * kRowChunks; first += kQuadLanes) {
    uint32_t words[kQuadLanes];
#pragma unroll
    for (int i = 0; i < kQuadLanes; ++i) {
      const int row = (first + i) / kRowChunks, column = (first + i) % kRowChunks * 2;
      words[i] = ptx::pack<Element>(tile.at(row, column), tile.at(row, column + 1));
    }
    quad_transpose(words);
    const bool straddles = first < kRowChunks && first + kQuadLanes > kRowChunks;
    const bool is_lower = (straddles ? first + lane : first) >= kRowChunks;
    const int row = is_lower * kRows / kThreadRows,
              column = (first - is_lower * kRowChunks) * kChunk;
    if (own.has(row, column)) {
      ptx::store_global(reinterpret_cast<uint4*>(own.at(row, column)),
                        uint4{words[0], words[1], words[2], words[3]});
    }
  }
}

// Calls `write(address, row, column)` for every `kWidth`-th of a thread's elements that exists.
template <int kWidth, class Tile, class Write>
JAX_ATTN_DEVICE void for_each_vector(const GlobalRows<float>& target, Write write) {
#pragma unroll
  for (int row = 0; row < kThreadRows; ++row) {
    if (!target.rows.contains(fragment_row(row))) continue;
    float* const own = target.at(fragment_row(row), Tile::first_column());
#pragma unroll
    for (int column = 0; column < Tile::kThreadColumns; column += kWidth) {
      if (Tile::first_column() + Tile::column_offset(column) < target.columns.end) {
        write(own + Tile::column_offset(column), row, column);
      }
    }
  }
}

template <int kColumns>
JAX_ATTN_DEVICE void store(const GlobalRows<float>& target, const Accumulator<kColumns, 8>& tile) {
  for_each_vector<4, Accumulator<kColumns, 8>>(target, [&](float* address, int row, int column) {
    ptx::store_global(reinterpret_cast<float4*>(address),
                      float4{tile.at(row, column), tile.at(row, column + 1),
                             tile.at(row, column + 2), tile.at(row, column + 3)});
  });
}

template <int kColumns>
JAX_ATTN_DEVICE void add(const GlobalRows<float>& target, const Accumulator<kColumns>& tile) {
  for_each_vector<2, Accumulator<kColumns>>(target, [&](float* address, int row, int column) {
    ptx::reduce_add(reinterpret_cast<float2*>(address),
                    {tile.at(row, column), tile.at(row, column + 1)});
  });
}

}  // namespace jax_attn::warp
