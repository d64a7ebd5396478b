// Arithmetic that came with Blackwell: on two floats at once, of three operands, and E2M1.
#pragma once

#include <cstdint>

#include "cuda/device/ptx/math.h"

namespace jax_attn::ptx {

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 1000
JAX_ATTN_DEVICE float2 add(float2 a, float2 b) { return __fadd2_rn(a, b); }
JAX_ATTN_DEVICE float2 multiply(float2 a, float2 b) { return __fmul2_rn(a, b); }
JAX_ATTN_DEVICE float2 fma(float2 a, float2 b, float2 c) { return __ffma2_rn(a, b, c); }
#else  // two instructions, with the same results
JAX_ATTN_DEVICE float2 add(float2 a, float2 b) {
  return {__fadd_rn(a.x, b.x), __fadd_rn(a.y, b.y)};
}
JAX_ATTN_DEVICE float2 multiply(float2 a, float2 b) {
  return {__fmul_rn(a.x, b.x), __fmul_rn(a.y, b.y)};
}
JAX_ATTN_DEVICE float2 fma(float2 a, float2 b, float2 c) {
  return {fma(a.x, b.x, c.x), fma(a.y, b.y, c.y)};
}
#endif

// It ignores a NaN operand.
JAX_ATTN_DEVICE float max3(float a, float b, float c) {
  float result;
  asm("max.f32 %0, %1, %2, %3;" : "=f"(result) : "f"(a), "f"(b), "f"(c));
  return result;
}

JAX_ATTN_DEVICE float max_or_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

// One byte, rounded to nearest even and held within the range, `low` in the low four bits.
JAX_ATTN_DEVICE uint32_t pack_float4(float low, float high) {
  uint32_t byte;
  asm("{ .reg .b8 pair; cvt.rn.satfinite.e2m1x2.f32 pair, %2, %1; cvt.u32.u8 %0, pair; }"
      : "=r"(byte)
      : "f"(low), "f"(high));
  return byte;
}

}  // namespace jax_attn::ptx
