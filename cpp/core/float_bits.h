// The bits of a float32, for conversions that are written in integers.
#pragma once

#include <cstdint>

#include "core/portability.h"

namespace jax_attn {

inline constexpr uint32_t kFloatSign = 0x80000000;

JAX_ATTN_INLINE uint32_t bits_of(float value) { return __builtin_bit_cast(uint32_t, value); }
JAX_ATTN_INLINE float float_from(uint32_t bits) { return __builtin_bit_cast(float, bits); }

// As integers these are in the order of the magnitudes, and a NaN is the largest.
JAX_ATTN_INLINE uint32_t magnitude_bits(float value) { return bits_of(value) & ~kFloatSign; }

// Drops the low `count` bits, rounding to nearest even.
JAX_ATTN_INLINE uint32_t round_off(uint32_t bits, int count) {
  return (bits + (1u << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

}  // namespace jax_attn
