// Tile sizes of the CPU kernels.
#pragma once

namespace jax_attn::cpu {

// One side of the scores lies along the vector lanes and stays put; the other streams past it.
// Forward holds queries and streams keys, backward holds keys and streams queries.
inline constexpr int kStripSize = 64;   // along the lanes: a strip's scores stay in L1
inline constexpr int kStreamTile = 96;  // a multiple of the matrix product's row block
inline constexpr int kHeldStrips = 4;   // that share each streamed tile's conversion to float
inline constexpr int kHeldTile = kHeldStrips * kStripSize;

// Rows that are read as vectors are padded to this, the widest vector's lanes.
inline constexpr int kRowAlignment = 16;

}  // namespace jax_attn::cpu
