// The quantised formats of a cache, one number at a time. jax_attn/_spec/cache.py gives the same
// bits.
#pragma once

#include <cstdint>

#include "core/cache.h"
#include "core/element.h"
#include "core/float_bits.h"
#include "core/portability.h"

namespace jax_attn::cache_format {

inline constexpr uint32_t kFloat8Nan = 0x7f;
inline constexpr uint32_t kFloat8Rebias = uint32_t{127 - 7}
                                          << 23;  // the exponent biases' difference
inline constexpr int kFloat8DroppedBits = 20;     // 23 fraction bits against 3
inline constexpr float kLargestInt8 = 127.0f, kLargestFloat4 = 6.0f;

JAX_ATTN_INLINE float from_float8(uint8_t bits) {
  const int magnitude = bits & kFloat8Nan;
  const uint32_t normal = (magnitude << kFloat8DroppedBits) + kFloat8Rebias;
  const uint32_t finite = magnitude < 8 ? bits_of(magnitude * 0x1p-9f) : normal;
  return float_from((magnitude == kFloat8Nan ? ~kFloatSign : finite) | (bits & 0x80u) << 24);
}

// To nearest even, saturating.
JAX_ATTN_INLINE uint8_t to_float8(float value) {
  if (value != value) return kFloat8Nan;
  const float magnitude = lesser(float_from(magnitude_bits(value)), float{Float8::kLargest});
  // The floats from 2^14 up are spaced like E4M3's subnormals, so the addition does the rounding.
  const uint32_t bits = magnitude < 0x1p-6f
                            ? bits_of(magnitude + 0x1p14f) - bits_of(0x1p14f)
                            : round_off(bits_of(magnitude) - kFloat8Rebias, kFloat8DroppedBits);
  return bits | (bits_of(value) & kFloatSign) >> 24;
}

// Likewise. NaN gives zero.
JAX_ATTN_INLINE uint8_t to_int8(float value) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  return value != value ? 0 : bits_of(clamp(value, -kLargestInt8, +kLargestInt8) + kRounder);
}

// The magnitudes of E2M1 are 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
JAX_ATTN_INLINE constexpr float from_float4(uint32_t code) {
  const int rank = code % 8;
  const float magnitude = rank <= 4 ? 0.5f * rank : rank == 7 ? 6.0f : rank - 2.0f;
  return code & 8 ? -magnitude : magnitude;
}

// Of `value / scale`, by comparisons that are exact.
JAX_ATTN_INLINE uint32_t to_float4(float value, float scale) {
  const float magnitude = float_from(magnitude_bits(value));
  uint32_t code = bits_of(value) & kFloatSign ? 8 : 0;
  for (int below = 0; below < 7; ++below) {
    const float tie = 0.5f * (from_float4(below) + from_float4(below + 1)) * scale;
    code += scale > 0.0f && (below % 2 ? magnitude >= tie : magnitude > tie);
  }
  return code;
}

// For an 8-bit row, from the `magnitude_bits` of its largest.
JAX_ATTN_INLINE float row_scale(CacheFormat format, uint32_t largest) {
  constexpr float kSmallest = 1e-12f;
  const float factor =
      format == CacheFormat::kFloat8 ? 1.0f / Float8::kLargest : 1.0f / kLargestInt8;
  return float_from(greater(largest, bits_of(kSmallest))) * factor;
}

// Many quotients of 16-bit numbers lie exactly between two values of the format. Without its last 8
// bits such a one goes to the even value, however a device divides.
JAX_ATTN_INLINE uint8_t to_byte(CacheFormat format, float value, float scale) {
  const float exact = value / scale;
  const float quotient = exact != exact ? exact : float_from(round_off(bits_of(exact), 8) << 8);
  return format == CacheFormat::kFloat8 ? to_float8(quotient) : to_int8(quotient);
}

// Returns the block's scale.
JAX_ATTN_INLINE uint8_t to_nvfloat4(const float* block, uint8_t* pairs) {
  uint32_t largest = 0;
  for (int i = 0; i < kNvFloat4Block; ++i) largest = greater(largest, magnitude_bits(block[i]));
  const uint8_t scale_bits = to_float8(float_from(largest) * (1.0f / kLargestFloat4));
  const float scale = from_float8(scale_bits);
  for (int i = 0; i < kNvFloat4Block; i += 2) {
    pairs[i / 2] = to_float4(block[i], scale) | to_float4(block[i + 1], scale) << 4;
  }
  return scale_bits;
}

}  // namespace jax_attn::cache_format
