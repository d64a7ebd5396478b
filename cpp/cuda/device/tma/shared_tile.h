// A tile in shared memory, in the layout that TMA writes and wgmma reads.
#pragma once

#include <cstdint>

#include "core/problem.h"
#include "cuda/device/ptx/cluster.h"
#include "cuda/device/ptx/thread.h"
#include "cuda/device/ptx/tma.h"
#include "cuda/device/tma/sizes.h"
#include "cuda/device/warp/chunks.h"

namespace jax_attn::tma {

// Part of a tile, as one side of a matrix product. The sum runs along the tile's columns, or along
// its rows if `kTransposed`.
template <class ElementT, bool kTransposedT, int kPanelBytes>
struct SharedOperand {
  using Element = ElementT;
  static constexpr bool kTransposed = kTransposedT;
  static_assert(sizeof(Element) == kElementBytes || !kTransposed, "wgmma cannot transpose FP8");

  uint32_t address;

  // In a cluster, an address has the block's rank in its upper bits. A descriptor has no room for
  // it.
  JAX_ATTN_DEVICE SharedOperand in_cluster() const { return {address % (1 << 18)}; }

  // For a tile that stays put. Its descriptors would be worked out before the loop, and spilled.
  JAX_ATTN_DEVICE SharedOperand unhoisted() const {
    SharedOperand same = *this;
    ptx::pin(same.address);
    return same;
  }

  // The wgmma descriptor for the 32 bytes of terms of the sum that start at `depth`.
  JAX_ATTN_DEVICE uint64_t descriptor(int depth) const {
    constexpr int kUnit = 16;
    constexpr uint32_t kLeadingOffset = (kTransposed ? kPanelBytes / kUnit : 1) << 16;
    constexpr uint64_t kStrideOffset = uint64_t{kSwizzleBytes / kUnit} << 32;
    constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
    const int byte = depth * sizeof(Element);
    const int offset = kTransposed ? depth * kPanelRowBytes
                                   : byte / kPanelRowBytes * kPanelBytes + byte % kPanelRowBytes;
    return kSwizzle128 | kStrideOffset | (address / kUnit + (kLeadingOffset + offset / kUnit));
  }
};

// Where a tile begins, in the coordinates of cuda::Context::tensor_map.
struct Corner {
  int sequence;
  int head;
  int row;
};

JAX_ATTN_DEVICE Corner corner_of(const Problem& problem, const Sequence& sequence, Side side,
                                 int head, int row = 0) {
  const int entry = sequence.input_entry(side);
  const int first_token = entry * uint32_t(problem.length(side)) + sequence.extent(side).begin;
  return {problem.is_packed() ? first_token : entry, head, row};
}

template <class Element, int kRows, int kColumns>
class alignas(kSwizzleBytes) SharedTile {
  static_assert(sizeof(Element) <= kElementBytes, "tiles hold 16-bit elements, or FP8");
  static_assert(kRows % kSwizzleRows == 0, "a panel is a whole number of swizzle periods");

  static constexpr int kPanels = panels_for(kColumns);
  static constexpr int kPanelBytes = kRows * kPanelRowBytes;

 public:
  static constexpr int kBytes = kPanels * kPanelBytes;

  // Starts the copy of kRows positions of one head.
  JAX_ATTN_DEVICE void load(const TensorMap& map, Corner corner, ptx::Mbarrier& barrier,
                            int first_column = 0) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      ptx::tma_load(base() + panel * kPanelBytes, map, first_column + panel * kPanelColumns,
                    corner.head, corner.row, corner.sequence, barrier);
    }
  }

  // The same for the rows from `first_row`, as many as the map's box has.
  JAX_ATTN_DEVICE void load_rows(ptx::CachePolicy policy, int first_row, const TensorMap& map,
                                 Corner corner, ptx::Mbarrier& barrier) {
#pragma unroll
    for (int column = 0; column < kColumns; column += kPanelColumns) {
      ptx::tma_load(policy, box_address(first_row, column), map, column, corner.head, corner.row,
                    corner.sequence, barrier);
    }
  }

  // A whole tile by both blocks of a cluster, which each read every other panel for both.
  JAX_ATTN_DEVICE void load_in_pair(const TensorMap& map, Corner corner, ptx::Mbarrier& barrier,
                                    int rank) {
    static_assert(kPanels % 2 == 0, "the blocks read equal shares");
    constexpr uint16_t kBothBlocks = 0b11;
#pragma unroll
    for (int even = 0; even < kPanels; even += 2) {
      ptx::tma_multicast(base() + (even + rank) * kPanelBytes, map, (even + rank) * kPanelColumns,
                         corner.head, corner.row, corner.sequence, barrier, kBothBlocks);
    }
  }

  // Starts them on their way to L2, while the tile is still in use.
  JAX_ATTN_DEVICE static void prefetch(const TensorMap& map, Corner corner) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      ptx::tma_prefetch(map, panel * kPanelColumns, corner.head, corner.row, corner.sequence);
    }
  }

  // The rows from `first`, a multiple of 8, as an operand that is summed along the columns from
  // the panel at `first_column`.
  JAX_ATTN_DEVICE SharedOperand<Element, false, kPanelBytes> rows(int first = 0,
                                                                  int first_column = 0) const {
    return {box_address(first, first_column)};
  }

  // The columns from `first`, a multiple of 64, as an operand that is summed along the rows from
  // `first_row`, a multiple of 8.
  JAX_ATTN_DEVICE SharedOperand<Element, true, kPanelBytes> columns(uint32_t first = 0,
                                                                    int first_row = 0) const {
    return {base() + first / kPanelColumns * kPanelBytes + first_row * kPanelRowBytes};
  }

  // Where a box that is to begin at this row and column lands.
  JAX_ATTN_DEVICE uint32_t box_address(int row, int column) const {
    return base() + column / kPanelColumns * kPanelBytes + row * kPanelRowBytes;
  }

  // The eight elements from `column`, a multiple of 8.
  JAX_ATTN_DEVICE uint32_t chunk_address(int row, int column) const {
    return base() + chunk_offset(row, column);
  }

  JAX_ATTN_DEVICE uint4 read_chunk(int row, int column) const {
    return ptx::load_shared(reinterpret_cast<const uint4*>(bytes_ + chunk_offset(row, column)));
  }

  // The two elements from `column`, which is even.
  JAX_ATTN_DEVICE uint32_t read_pair(int row, uint32_t column) const {
    const uint32_t offset = chunk_offset(row, column) + column % kChunkColumns * kElementBytes;
    return ptx::load_shared(reinterpret_cast<const uint32_t*>(bytes_ + offset));
  }

 private:
  JAX_ATTN_DEVICE uint32_t base() const { return ptx::shared_address(bytes_); }

  JAX_ATTN_DEVICE static uint32_t chunk_offset(uint32_t row, uint32_t column) {
    const uint32_t chunk = (column % kPanelColumns / kChunkColumns) ^ (row % kSwizzleRows);
    return column / kPanelColumns * kPanelBytes + row * kPanelRowBytes + chunk * kChunkBytes;
  }

  unsigned char bytes_[kBytes];
};

}  // namespace jax_attn::tma
