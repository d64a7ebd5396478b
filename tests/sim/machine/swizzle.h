// The 128-byte swizzle, as TMA and wgmma apply it: to the bits of an address.
#pragma once

#include <cstdint>

namespace jax_attn::sim {

inline constexpr int kSwizzleSpan = 128;
inline constexpr int kSwizzlePeriod = 1024;

// Bits 4 to 6 are flipped by bits 7 to 9.
inline uint32_t swizzle(uint32_t address) { return address ^ (address >> 3 & 0x70); }

}  // namespace jax_attn::sim
