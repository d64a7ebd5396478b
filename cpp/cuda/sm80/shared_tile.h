// A tile in shared memory, which the block fills by cp.async and a warp reads in 16-byte chunks.
#pragma once

#include <cstdint>

#include "cuda/ptx/async_copy.h"
#include "cuda/warp/global_rows.h"

namespace jax_attn::sm80 {

using warp::kChunkBytes;

JAX_ATTN_DEVICE uint32_t held_lane() { return ptx::held_thread_index() % warp::kThreads; }

// A tile is a row of panels, each up to 128 bytes wide. The chunks of a panel's row are permuted by
// XOR, so that the same chunk of eight rows in a row spans all banks.
//
// Row p of the tile holds the position that an Accumulator with runs of `kRun` takes the p-th
// column of a product for.
template <class Element, int kRows, int kColumns, int kRun = 2>
class alignas(128) SharedTile {
  static constexpr int kChunkElements = warp::kChunkElements<Element>;
  static constexpr int kPanelChunks = lesser(8, kColumns / kChunkElements);
  static constexpr int kPanelRowBytes = kPanelChunks * kChunkBytes;
  static constexpr int kPanelBytes = kRows * kPanelRowBytes;

 public:
  static constexpr int kChunks = kColumns / kChunkElements;

  // One lane's chunk, from which those at constant distances cost at most one XOR.
  struct Cursor {
    uint32_t address;

    // `rows` is a multiple of 8, and `chunks` has no bit in common with the cursor's own chunk.
    JAX_ATTN_DEVICE uint32_t at(int rows, int chunks) const {
      return (address ^ chunks % kPanelChunks * kChunkBytes) + chunks / kPanelChunks * kPanelBytes +
             rows * kPanelRowBytes;
    }
  };

  JAX_ATTN_DEVICE Cursor cursor(uint32_t row, uint32_t chunk) const {
    const uint32_t swizzle = row * kPanelChunks / 8 % kPanelChunks;
    return {ptx::shared_address(bytes_) + chunk / kPanelChunks * kPanelBytes +
            row * kPanelRowBytes + (chunk % kPanelChunks ^ swizzle) * kChunkBytes};
  }

  // By all `kThreads` of the block. What `source` does not have becomes zeros.
  template <int kThreads>
  JAX_ATTN_DEVICE void start_load(const warp::GlobalRows<const Element>& source) {
    constexpr int kRowsAtOnce = lesser(kRows, kThreads / kPanelChunks);
    constexpr int kChunksAtOnce = kThreads / kRowsAtOnce;
    static_assert(kRowsAtOnce % 8 == 0 && kChunks % kChunksAtOnce == 0, "every round is whole");

    const uint32_t thread = ptx::held_thread_index();
    const int row = thread / kPanelChunks % kRowsAtOnce;
    const int chunk = thread / (kPanelChunks * kRowsAtOnce) * kPanelChunks + thread % kPanelChunks;
    const Cursor target = cursor(row, chunk);
    const auto own = source.from(position_in(row), chunk * kChunkElements);
    const auto copy = [&](int rows, int chunks, bool exists) {
      const Element* const first = own.at(position_in(rows), 0);
      ptx::copy_async<kChunkBytes>(target.at(rows, chunks), first + chunks * kChunkElements, exists);
    };
    constexpr int kRounds = kRows / kRowsAtOnce * (kChunks / kChunksAtOnce);
    const auto rows_of = [](uint32_t round) { return round / (kChunks / kChunksAtOnce) * kRowsAtOnce; };
    const auto chunks_of = [](uint32_t round) { return round % (kChunks / kChunksAtOnce) * kChunksAtOnce; };

    if (source.rows.contains({0, kRows}) && source.columns.begin <= 0) {
#pragma unroll
      for (int i = 0; i < kRounds; ++i) copy(rows_of(i), chunks_of(i), chunks_of(i) * kChunkElements < own.columns.end);
      return;
    }
    // Only a ragged tile comes here. Unrolled, its tests would be hoisted into every step.
#pragma unroll 1
    for (int i = 0; i < kRounds; ++i) {
      copy(rows_of(i), chunks_of(i), own.rows.contains(position_in(rows_of(i))) && own.columns.contains(chunks_of(i) * kChunkElements));
    }
  }

 private:
  // This only moves bits, so it is additive over rows that share none.
  JAX_ATTN_DEVICE static int position_in(uint32_t row) {
    const uint32_t lane_in_quad = row % 8 / 2, column = row / 8 * 2 + row % 2;
    return (column / kRun * warp::kQuadLanes + lane_in_quad) * kRun + column % kRun;
  }

  unsigned char bytes_[kRows * kColumns * sizeof(Element)];
};

}  // namespace jax_attn::sm80
