// One entry of the batch, or one of the sequences that are packed into it.
#pragma once

#include "core/portability.h"
#include "core/visibility.h"

namespace jax_attn {

// A kernel holds a tile of one side of the scores, its rows, and streams the other past it.
enum class Side { kQueries, kKeys };

JAX_ATTN_INLINE constexpr Side other(Side side) {
  return side == Side::kQueries ? Side::kKeys : Side::kQueries;
}

struct Sequence {
  int batch;

  // Its positions in the entry's arrays, padding included. All other positions are relative to the
  // beginnings of these.
  Interval queries;
  Interval keys;

  Visibility visibility;
  int key_entry;  // of the keys and values, which several entries of the batch may share

  JAX_ATTN_INLINE constexpr int input_entry(Side side) const {
    return side == Side::kQueries ? batch : key_entry;
  }
  JAX_ATTN_INLINE constexpr Interval extent(Side side) const {
    return side == Side::kQueries ? queries : keys;
  }
  JAX_ATTN_INLINE constexpr int live(Side side) const {
    return side == Side::kQueries ? visibility.rows : visibility.columns;
  }
  JAX_ATTN_INLINE constexpr Visibility with_rows(Side side) const {
    return side == Side::kQueries ? visibility : visibility.transposed();
  }
};

}  // namespace jax_attn
