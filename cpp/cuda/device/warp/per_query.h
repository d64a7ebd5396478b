// One value for each query of a tile of scores, whichever side the queries are on.
#pragma once

#include <cstdint>

#include "cuda/device/ptx/memory.h"
#include "cuda/device/warp/fragment.h"

namespace jax_attn::warp {

// Where queries are rows, the values stay in two registers.
struct PerRow {
  float values[kThreadRows];

  // From an array of the log-sum-exp's shape.
  template <class Tile>
  JAX_ATTN_DEVICE static PerRow read(const float* array, const Tile& tile) {
    const float* const own = array + tile.problem.row_offset(tile.sequence, tile.head);
    return {{ptx::load_global(own + tile.live_row(0)), ptx::load_global(own + tile.live_row(1))}};
  }

  template <class Scores>
  JAX_ATTN_DEVICE PerRow load() const {
    return *this;
  }

  JAX_ATTN_DEVICE float at(int row, int) const { return values[row]; }
};

// Those of a thread's columns.
template <int kCount>
struct ColumnValues {
  float own[kCount];

  JAX_ATTN_DEVICE float at(int, int column) const { return own[column]; }
};

// Where they are columns, the values lie in shared memory from the tile's first column on, in
// groups of four. Those of `kInterleaved` such arrays take turns.
template <int kInterleaved = 1>
struct PerColumn {
  const float* values;

  JAX_ATTN_DEVICE static constexpr int offset(uint32_t column) {
    return kInterleaved == 1 ? column : column / 4 * 4 * kInterleaved + column % 4;
  }

  template <class Scores>
  JAX_ATTN_DEVICE ColumnValues<Scores::kThreadColumns> load() const {
    ColumnValues<Scores::kThreadColumns> loaded;
    const float* const first = values + offset(Scores::first_column());
#pragma unroll
    for (int column = 0; column < Scores::kThreadColumns; column += lesser(int{Scores::kRun}, 4)) {
      const float* const run = first + offset(Scores::column_offset(column));
      float* const own = loaded.own + column;
      if constexpr (Scores::kRun == 2) {
        const float2 two = ptx::load_shared(reinterpret_cast<const float2*>(run));
        own[0] = two.x, own[1] = two.y;
      } else {
        const float4 four = ptx::load_shared(reinterpret_cast<const float4*>(run));
        own[0] = four.x, own[1] = four.y, own[2] = four.z, own[3] = four.w;
      }
    }
    return loaded;
  }
};

}  // namespace jax_attn::warp
