// Vectors of floats, as wide as the instruction set that this file is being compiled for.
//
// Everything that kernels.cc includes from this folder has internal linkage, so that the copies for
// different instruction sets are never taken for one another.
#pragma once

#include <cstdint>

#include "core/portability.h"

namespace jax_attn::cpu {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kVectorRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kVectorRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kVectorRegisters = 32;
#else
constexpr int kLanes = 4, kVectorRegisters = 16;
#endif

using Floats = float __attribute__((vector_size(kLanes * sizeof(float))));
using Ints = int32_t __attribute__((vector_size(kLanes * sizeof(float))));

JAX_ATTN_INLINE Floats load(const float* address) {
  Floats vector;
  __builtin_memcpy(&vector, address, sizeof vector);
  return vector;
}

JAX_ATTN_INLINE void store(float* address, Floats vector) {
  __builtin_memcpy(address, &vector, sizeof vector);
}

JAX_ATTN_INLINE Floats splat(float value) { return value - Floats{}; }

JAX_ATTN_INLINE Ints lane_indices() {
  Ints indices;
  for (int lane = 0; lane < kLanes; ++lane) indices[lane] = lane;
  return indices;
}

JAX_ATTN_INLINE float sum_of_lanes(Floats vector) {
  using Quarter = float __attribute__((vector_size(4 * sizeof(float))));
  Quarter quarters[kLanes / 4];
  __builtin_memcpy(quarters, &vector, sizeof vector);
  for (int i = 1; i < kLanes / 4; ++i) quarters[0] += quarters[i];
  return (quarters[0][0] + quarters[0][2]) + (quarters[0][1] + quarters[0][3]);
}

// Ignores a NaN in `b`.
JAX_ATTN_INLINE Floats maximum(Floats a, Floats b) { return b > a ? b : a; }

// Within 2 units in the last place. Exactly 1 at 0, exactly 0 below -126.5, and NaN for NaN.
JAX_ATTN_INLINE Floats exp2(Floats x) {
  constexpr int kExponentBias = 127, kFractionBits = 23;
  constexpr float kCoefficients[] = {1.53707049e-04f,
                                     1.33998482e-03f,
                                     9.61837359e-03f,
                                     5.55032901e-02f,
                                     2.40226477e-01f,
                                     6.93147182e-01f,
                                     1.0f};
  x = x < -127.0f ? splat(-127.0f) : x;
  x = x > 128.0f ? splat(128.0f) : x;

  // Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
  constexpr float kRounder = 3 << (kFractionBits - 1);
  const Floats shifted = x + (kRounder + kExponentBias);
  const Floats fraction = x - (shifted - (kRounder + kExponentBias));
  Floats power = splat(kCoefficients[0]);
  for (int i = 1; i < int{sizeof kCoefficients / sizeof(float)}; ++i) {
    power = power * fraction + kCoefficients[i];
  }
  return power * reinterpret_cast<Floats>(reinterpret_cast<Ints>(shifted) << kFractionBits);
}

}  // namespace
}  // namespace jax_attn::cpu
