// Special functions and conversions.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/element.h"
#include "cuda/device/ptx/thread.h"

namespace jax_attn::ptx {

JAX_ATTN_DEVICE float exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// These two came with Hopper, and trap in code for earlier GPUs.
JAX_ATTN_DEVICE uint16_t exp2_bfloat16(uint16_t bits) {
#if __CUDA_ARCH__ >= 900
  asm("ex2.approx.ftz.bf16 %0, %0;" : "+h"(bits));
#else
  __trap();
#endif
  return bits;
}

JAX_ATTN_DEVICE uint32_t exp2_bfloat16_pair(uint32_t bits) {
#if __CUDA_ARCH__ >= 900
  asm("ex2.approx.ftz.bf16x2 %0, %0;" : "+r"(bits));
#else
  __trap();
#endif
  return bits;
}

JAX_ATTN_DEVICE float log2(float x) {
  float result;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

JAX_ATTN_DEVICE float reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

JAX_ATTN_DEVICE float reciprocal_square_root(float x) {
  float result;
  asm("rsqrt.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Both ignore a NaN operand.
JAX_ATTN_DEVICE float max(float a, float b) { return fmaxf(a, b); }
JAX_ATTN_DEVICE float min(float a, float b) { return fminf(a, b); }

// The one whose bits are the largest signed integer. Since Hopper that is a single instruction.
JAX_ATTN_DEVICE float max_as_integers(float a, float b, float c) {
  return __int_as_float(__vimax3_s32(__float_as_int(a), __float_as_int(b), __float_as_int(c)));
}

JAX_ATTN_DEVICE float fma(float a, float b, float c) { return fmaf(a, b, c); }

// Never fused with a product before it, so that it rounds alike in every kernel.
JAX_ATTN_DEVICE float add_unfused(float a, float b) { return __fadd_rn(a, b); }

JAX_ATTN_DEVICE uint32_t bits_of(float value) { return __float_as_uint(value); }
JAX_ATTN_DEVICE float float_from(uint32_t bits) { return __uint_as_float(bits); }

// One predicated instruction, where the compiler would select and then add.
JAX_ATTN_DEVICE void set_bits_if(bool condition, uint32_t& word, uint32_t bits) {
  asm("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p or.b32 %0, %0, %2; }"
      : "+r"(word)
      : "r"(int{condition}), "r"(bits));
}

// To nearest, ties away from zero. The low 13 bits of the result are zero.
JAX_ATTN_DEVICE uint32_t round_to_tf32(uint32_t bits) {
  uint32_t rounded;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(float_from(bits)));
  return rounded;
}

// Two values rounded to nearest even, `low` in the low half.
template <class Element>
JAX_ATTN_DEVICE uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<Element, BFloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// Of two such pairs, rounded likewise. Ampere has only the fused form in bfloat16.
template <class Element>
JAX_ATTN_DEVICE uint32_t add_pairs(uint32_t a, uint32_t b) {
  if constexpr (std::is_same_v<Element, BFloat16> && __CUDA_ARCH__ < 900) {
    asm("fma.rn.bf16x2 %0, %0, %2, %1;" : "+r"(a) : "r"(b), "r"(0x3f803f80));
  } else if constexpr (std::is_same_v<Element, BFloat16>) {
    asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  }
  return a;
}

// Likewise, and adding -0 changes nothing.
template <class Element>
JAX_ATTN_DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  if constexpr (std::is_same_v<Element, BFloat16>) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000));
  } else {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  }
  return a;
}

// Those of `set` where `mask` has a one, and elsewhere those of `clear`. With two constants the
// compiler would take two instructions.
JAX_ATTN_DEVICE uint32_t select_bits(uint32_t mask, uint32_t set, uint32_t clear) {
  asm("lop3.b32 %0, %1, %0, %2, 0xca;" : "+r"(set) : "r"(mask), "r"(clear));
  return set;
}

// Each four bits of `selector` pick a byte: 0 to 3 of `low`, 4 to 7 of `high`, and with 8 added a
// byte full of its sign.
JAX_ATTN_DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}

// Four values as E4M3, rounded to nearest even and held within its range, `a` in the lowest byte.
JAX_ATTN_DEVICE uint32_t pack_float8(float a, float b, float c, float d) {
  uint32_t word;
  asm("{ .reg .b16 low, high;\n"
      "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "mov.b32 %0, {low, high}; }"
      : "=r"(word)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return word;
}

// Whether the GPU has `widen_float8`, which came with Ada.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 890
inline constexpr bool kWidensFloat8 = false;
#else
inline constexpr bool kWidensFloat8 = true;
#endif

// The low (0) or the high (1) two of those four, as a pair of float16.
JAX_ATTN_DEVICE uint32_t widen_float8(uint32_t word, int half) {
  uint32_t pair;
  uint16_t halves[2];
  asm("mov.b32 {%0, %1}, %2;"
      : "=h"(halves[0]), "=h"(halves[1])
      : "r"(word));  // a shift would stay one
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(halves[half]));
  return pair;
}

// The low (0) or the high (1) element of a pair.
template <class Element>
JAX_ATTN_DEVICE float widen(uint32_t pair, int half = 0) {
  if constexpr (std::is_same_v<Element, BFloat16>) {
    return float_from(half == 0 ? pair << 16 : pair & 0xffff0000);
  } else {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<uint16_t>(pair >> 16 * half)));
    return value;
  }
}

}  // namespace jax_attn::ptx
