// Cuts a sequence into tiles from its end, so that the ragged tile is the first.
//
// That tile starts at a negative position, which loads as zeros. No tile of live data ever holds
// what lies past a length, so NaN in the padding cannot meet a zero weight in a matrix product.
// Under causality the ragged query tile is also the cheapest one, not the dearest.
#pragma once

#include "core/portability.h"
#include "core/visibility.h"

namespace jax_attn {

struct Tiling {
  int length;
  int tile_size;

  // The tiles that hold positions below `length`. Later ones hold nothing but padding.
  JAX_ATTN_INLINE constexpr int count() const { return ceil_div(length, tile_size); }

  JAX_ATTN_INLINE constexpr int start(int index) const {
    return length - (count() - index) * tile_size;
  }

  JAX_ATTN_INLINE constexpr Interval span(int index) const {
    return Interval::of_size(start(index), tile_size);
  }

  // The indices of the tiles that overlap `positions`, which must not be negative.
  JAX_ATTN_INLINE constexpr Interval tiles_over(Interval positions) const {
    if (positions.empty()) return {};
    const Interval shifted = positions.relative_to(start(0));
    return {shifted.begin / tile_size, ceil_div(shifted.end, tile_size)};
  }
};

// How many tiles reach the end of an array. One more may be needed when the tiles are anchored at
// a length that is only known on the device.
JAX_ATTN_INLINE constexpr int tiles_to_cover(int array_size, int tile_size, bool has_lengths) {
  return ceil_div(array_size, tile_size) + (has_lengths ? 1 : 0);
}

}  // namespace jax_attn
