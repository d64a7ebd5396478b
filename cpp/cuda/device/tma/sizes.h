// The layout of a tile that TMA writes to shared memory, which the host needs too.
#pragma once

#include "core/portability.h"
#include "cuda/device/warp/sizes.h"

namespace jax_attn::tma {

// A tile is a row of panels, each 64 columns (128 bytes) wide. Within a panel, the 16-byte chunks
// of a row are permuted by XOR with the row's index modulo 8, so that a column spans all banks.
// A column of FP8 is a pair of elements.
inline constexpr int kElementBytes = 2;
inline constexpr int kPanelColumns = 64;
inline constexpr int kPanelRowBytes = kPanelColumns * kElementBytes;
inline constexpr int kChunkBytes = warp::kChunkBytes;
inline constexpr int kChunkColumns = kChunkBytes / kElementBytes;
inline constexpr int kSwizzleRows = 8;
inline constexpr int kSwizzleBytes = kSwizzleRows * kPanelRowBytes;

// The last may be partly unused.
JAX_ATTN_INLINE constexpr int panels_for(int columns) { return ceil_div(columns, kPanelColumns); }

}  // namespace jax_attn::tma
