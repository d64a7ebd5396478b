// The model of cpp/cuda/device/ptx/packed_math.h.
#pragma once

#include <vector_types.h>

#include <cstdint>

#include "cuda/device/ptx/math.h"

namespace jax_attn::sim {

inline constexpr float kFloat4Magnitudes[] = {0.0f, 0.5f, 1.0f, 1.5f, 2.0f, 3.0f, 4.0f, 6.0f};

inline float widen_float4(uint32_t bits) {
  return (bits & 8 ? -1 : 1) * kFloat4Magnitudes[bits & 7];
}

// E2M1 has no NaN, which becomes its largest number.
inline uint32_t round_to_float4(float x) {
  if (x != x) return 7;
  const float twice = 2 * __builtin_fabsf(x);
  uint32_t code = 0;
  for (; code < 7; ++code) {
    const float tie = kFloat4Magnitudes[code] + kFloat4Magnitudes[code + 1];
    if (twice < tie || (twice == tie && code % 2 == 0)) break;
  }
  return code | (__builtin_signbit(x) ? 8 : 0);
}

}  // namespace jax_attn::sim

namespace jax_attn::ptx {

// The compiler must not fuse these two with what stands beside them.
inline float2 add(float2 a, float2 b) { return {fma(a.x, 1.0f, b.x), fma(a.y, 1.0f, b.y)}; }
inline float2 multiply(float2 a, float2 b) { return {fma(a.x, b.x, -0.0f), fma(a.y, b.y, -0.0f)}; }
inline float2 fma(float2 a, float2 b, float2 c) { return {fma(a.x, b.x, c.x), fma(a.y, b.y, c.y)}; }

inline float max3(float a, float b, float c) { return max(max(a, b), c); }
inline float max_or_nan(float a, float b) { return a > b || a != a ? a : b; }

inline uint32_t pack_float4(float low, float high) {
  return sim::round_to_float4(low) | sim::round_to_float4(high) << 4;
}

}  // namespace jax_attn::ptx
