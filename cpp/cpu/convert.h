// Conversions between the stored element types and float, in integer code that vectorises.
#pragma once

#include <cstdint>

#include "core/element.h"
#include "core/float_bits.h"
#include "core/portability.h"

namespace jax_attn::cpu {
namespace {

constexpr uint32_t kFloatInfinity = 0x7f800000;
constexpr uint32_t kHalfSign = 0x8000, kHalfInfinity = 0x7c00, kHalfSmallestNormal = 0x0400;
constexpr int kDroppedHalfBits = 13;                        // 23 fraction bits against 10
constexpr uint32_t kHalfRebias = uint32_t{127 - 15} << 23;  // the exponent biases' difference
constexpr float kHalfSubnormalStep = 0x1p-24f;

JAX_ATTN_INLINE float widen(float value) { return value; }
JAX_ATTN_INLINE float widen(BFloat16 value) { return float_from(uint32_t{value.bits} << 16); }

JAX_ATTN_INLINE float widen(Float16 value) {
  const uint32_t magnitude = value.bits & ~kHalfSign;
  const uint32_t rebias = magnitude >= kHalfInfinity ? 2 * kHalfRebias : kHalfRebias;
  const uint32_t normal = (magnitude << kDroppedHalfBits) + rebias;
  const uint32_t subnormal = bits_of(static_cast<int32_t>(magnitude) * kHalfSubnormalStep);
  return float_from((magnitude < kHalfSmallestNormal ? subnormal : normal) |
                    (value.bits & kHalfSign) << 16);
}

JAX_ATTN_INLINE void narrow(float value, float& result) { result = value; }

JAX_ATTN_INLINE void narrow(float value, BFloat16& result) {
  constexpr uint32_t kNan = 0x7fc0;
  const bool is_nan = (bits_of(value) & ~kFloatSign) > kFloatInfinity;
  result.bits = is_nan ? kNan : round_off(bits_of(value), 16);
}

JAX_ATTN_INLINE void narrow(float value, Float16& result) {
  constexpr uint32_t kNan = 0x7e00;
  const uint32_t magnitude = bits_of(value) & ~kFloatSign;
  const uint32_t normal =
      lesser(round_off(magnitude - kHalfRebias, kDroppedHalfBits), kHalfInfinity);
  // The floats from 0.5 up are spaced like float16's subnormals, so the addition does the rounding.
  const uint32_t subnormal = bits_of(float_from(magnitude) + 0.5f) - bits_of(0.5f);
  const uint32_t finite =
      magnitude < kHalfRebias + (kHalfSmallestNormal << kDroppedHalfBits) ? subnormal : normal;
  result.bits = (magnitude > kFloatInfinity ? kNan : finite) | (bits_of(value) >> 16 & kHalfSign);
}

}  // namespace
}  // namespace jax_attn::cpu
