// A tile in shared memory, which the block fills by cp.async and a warp reads in 16-byte chunks.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/device/mma/config.h"
#include "cuda/device/ptx/async_copy.h"
#include "cuda/device/warp/global_rows.h"

namespace jax_attn::mma {

using warp::kChunkBytes;

JAX_ATTN_DEVICE uint32_t held_lane() { return ptx::held_thread_index() % warp::kThreads; }

// Calls `visit` with the answer as a type, so that one branch serves all copies of a step.
template <class Visit>
JAX_ATTN_DEVICE void with_raggedness(bool is_ragged, Visit visit) {
  is_ragged ? visit(std::true_type{}) : visit(std::false_type{});
}

// A tile is a row of panels, each up to 128 bytes wide. The chunks of a panel's row are permuted by
// XOR, so that the same chunk of eight rows in a row spans all banks.
//
// Row p of the tile holds the position that an Accumulator with runs of `kRun` takes the p-th
// column of a product for.
template <class Element, int kRows, int kColumns, int kRun = 2>
class alignas(kStorageAlignment) SharedTile {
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

  JAX_ATTN_DEVICE uint32_t chunk_address(uint32_t row, uint32_t column) const {
    return cursor(row, column / kChunkElements).address;
  }

  // Starts copies of rows that may lie anywhere, by all `kThreads` of the block. `start_of(row)` is
  // where one begins. All but `rows`, and the channels from `channels` on, become zeros.
  template <int kThreads, bool kUnrolled, class StartOf>
  JAX_ATTN_DEVICE void gather(ptx::CachePolicy policy, Interval rows, int channels,
                              StartOf start_of) {
    static_assert(kRun == 2 && kRows * kChunks % kThreads == 0, "rows are in order, rounds whole");
    constexpr int kRowThreads = lesser(kChunks, kThreads), kRowsAtOnce = kThreads / kRowThreads;
    const uint32_t thread = ptx::held_thread_index() % kThreads;
#pragma unroll(kUnrolled ? kRows : 1)
    for (int first_row = 0; first_row < kRows; first_row += kRowsAtOnce) {
      const int row = first_row + thread / kRowThreads;
      const Element* const source = start_of(row);
#pragma unroll
      for (int first_chunk = 0; first_chunk < kChunks; first_chunk += kRowThreads) {
        const int chunk = first_chunk + thread % kRowThreads;
        ptx::copy_chunk_async(policy, cursor(row, chunk).address, source + chunk * kChunkElements,
                              rows.contains(row) && chunk * kChunkElements < channels);
      }
    }
  }

  // A thread's share of the copies into such tiles from one array, by all `kThreads` of the block.
  template <int kThreads>
  class Loader {
    static constexpr int kRowsAtOnce = lesser(kRows, kThreads / kPanelChunks);
    static constexpr int kChunksAtOnce = kThreads / kRowsAtOnce;
    static_assert(kRowsAtOnce % 8 == 0 && kChunks % kChunksAtOnce == 0, "every round is whole");

   public:
    JAX_ATTN_DEVICE explicit Loader(const warp::GlobalRows<const Element>& source)
        : source_(source) {
      const Share own(ptx::held_thread_index());
      source_.corner = source.at(position_in(own.row), own.chunk * kChunkElements);
      ptx::pin(source_.corner);
    }

    // What the array does not have becomes zeros. Unless `kRagged`, that can only be last columns.
    template <bool kRagged>
    JAX_ATTN_DEVICE void start(SharedTile& tile, int first_row, int first_column = 0) const {
      const Share own(kRagged ? ptx::thread_index() : ptx::held_thread_index());
      const Cursor target = tile.cursor(own.row, own.chunk);
      const auto source = source_.from(first_row, first_column);
      // Unrolled, the tests of the rare ragged tile would be hoisted into every step.
#pragma unroll(kRagged ? 1 : kRows)
      for (int rows = 0; rows < kRows; rows += kRowsAtOnce) {
        const Element* const first = source.at(position_in(rows), 0);
        const bool has_row = source.rows.contains(position_in(own.row + rows));
#pragma unroll
        for (int chunks = 0; chunks < kChunks; chunks += kChunksAtOnce) {
          const int column = (own.chunk + chunks) * kChunkElements;
          const bool exists =
              kRagged ? has_row && source.columns.contains(column) : column < source.columns.end;
          ptx::copy_async<kChunkBytes>(target.at(rows, chunks), first + chunks * kChunkElements,
                                       exists);
        }
      }
    }

   private:
    // A thread's first chunk.
    struct Share {
      JAX_ATTN_DEVICE explicit Share(uint32_t thread)
          : row(thread / kPanelChunks % kRowsAtOnce),
            chunk(thread % kThreads / (kPanelChunks * kRowsAtOnce) * kPanelChunks +
                  thread % kPanelChunks) {}

      uint32_t row;
      uint32_t chunk;
    };

    warp::GlobalRows<const Element>
        source_;  // with that chunk for its corner, and the tile's bounds
  };

 private:
  // This only moves bits, so it is additive over rows that share none.
  JAX_ATTN_DEVICE static int position_in(uint32_t row) {
    const uint32_t lane_in_quad = row % 8 / 2, column = row / 8 * 2 + row % 2;
    return (column / kRun * warp::kQuadLanes + lane_in_quad) * kRun + column % kRun;
  }

  unsigned char bytes_[kRows * kColumns * sizeof(Element)];
};

// Also for an array of stages.
template <class Tile, int kThreads>
using LoaderOf = typename std::remove_extent_t<Tile>::template Loader<kThreads>;

}  // namespace jax_attn::mma
