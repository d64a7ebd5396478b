// The arithmetic of a program (program.h), for the CPU's interpreter and for generated CUDA code.
//
// Each operation gives what XLA's does, for every input: integers wrap, and nothing is undefined.
// An unsigned integer travels as the int with the same bits.
#pragma once

#include <climits>
#include <cmath>
#include <cstdint>

#include "core/float_bits.h"
#include "core/portability.h"
#include "core/softmax.h"

namespace jax_attn::op {

JAX_ATTN_INLINE bool not_bool(bool a) { return !a; }
JAX_ATTN_INLINE bool and_bool(bool a, bool b) { return a & b; }
JAX_ATTN_INLINE bool or_bool(bool a, bool b) { return a | b; }

JAX_ATTN_INLINE int add_s32(int a, int b) { return uint32_t(a) + uint32_t(b); }
JAX_ATTN_INLINE int sub_s32(int a, int b) { return uint32_t(a) - uint32_t(b); }
JAX_ATTN_INLINE int mul_s32(int a, int b) { return uint32_t(a) * uint32_t(b); }
JAX_ATTN_INLINE int min_s32(int a, int b) { return lesser(a, b); }
JAX_ATTN_INLINE int max_s32(int a, int b) { return greater(a, b); }
JAX_ATTN_INLINE int and_s32(int a, int b) { return a & b; }
JAX_ATTN_INLINE int or_s32(int a, int b) { return a | b; }
JAX_ATTN_INLINE int xor_s32(int a, int b) { return a ^ b; }
JAX_ATTN_INLINE int popcount_s32(int a) { return count_ones(uint32_t(a)); }
JAX_ATTN_INLINE int clz_s32(int a) { return a == 0 ? 32 : leading_zeros(a); }

// These round toward zero.
JAX_ATTN_INLINE int div_s32(int a, int b) { return b == 0 ? -1 : b == -1 ? sub_s32(0, a) : a / b; }
JAX_ATTN_INLINE int rem_s32(int a, int b) { return b == 0 ? a : b == -1 ? 0 : a % b; }
JAX_ATTN_INLINE int div_u32(int a, int b) { return b == 0 ? ~0u : uint32_t(a) / uint32_t(b); }
JAX_ATTN_INLINE int rem_u32(int a, int b) { return b == 0 ? uint32_t(a) : uint32_t(a) % b; }

JAX_ATTN_INLINE int shl_s32(int a, int b) { return uint32_t(b) < 32 ? uint32_t(a) << b : 0; }
JAX_ATTN_INLINE int shr_s32(int a, int b) { return a >> lesser<uint32_t>(b, 31); }
JAX_ATTN_INLINE int shr_u32(int a, int b) { return uint32_t(b) < 32 ? uint32_t(a) >> b : 0; }

JAX_ATTN_INLINE bool eq_s32(int a, int b) { return a == b; }
JAX_ATTN_INLINE bool lt_s32(int a, int b) { return a < b; }
JAX_ATTN_INLINE bool lt_u32(int a, int b) { return uint32_t(a) < uint32_t(b); }
JAX_ATTN_INLINE bool eq_f32(float a, float b) { return a == b; }
JAX_ATTN_INLINE bool lt_f32(float a, float b) { return a < b; }
JAX_ATTN_INLINE bool le_f32(float a, float b) { return a <= b; }
JAX_ATTN_INLINE int select_s32(bool condition, int a, int b) { return condition ? a : b; }
JAX_ATTN_INLINE float select_f32(bool condition, float a, float b) { return condition ? a : b; }

JAX_ATTN_INLINE float add_f32(float a, float b) { return a + b; }
JAX_ATTN_INLINE float sub_f32(float a, float b) { return a - b; }
JAX_ATTN_INLINE float mul_f32(float a, float b) { return a * b; }
JAX_ATTN_INLINE float div_f32(float a, float b) { return a / b; }
JAX_ATTN_INLINE float rem_f32(float a, float b) { return fmodf(a, b); }
JAX_ATTN_INLINE float min_f32(float a, float b) { return a < b || a != a ? a : b; }
JAX_ATTN_INLINE float max_f32(float a, float b) { return a > b || a != a ? a : b; }
JAX_ATTN_INLINE float neg_f32(float a) { return -a; }
JAX_ATTN_INLINE float abs_f32(float a) { return fabsf(a); }
JAX_ATTN_INLINE float floor_f32(float a) { return floorf(a); }
JAX_ATTN_INLINE float rint_f32(float a) { return rintf(a); }
JAX_ATTN_INLINE float sqrt_f32(float a) { return sqrtf(a); }
JAX_ATTN_INLINE float exp_f32(float a) { return quick_exp(a); }
JAX_ATTN_INLINE float expm1_f32(float a) { return expm1f(a); }
JAX_ATTN_INLINE float log_f32(float a) { return logf(a); }
JAX_ATTN_INLINE float log1p_f32(float a) { return log1pf(a); }
JAX_ATTN_INLINE float erf_f32(float a) { return erff(a); }

// These are long and full of branches. With a copy for each of a thread's scores, a backward kernel
// would take minutes to compile.
#if defined(__CUDACC__)
#define JAX_ATTN_CALLED __device__ __attribute__((noinline, const)) inline
#else
#define JAX_ATTN_CALLED JAX_ATTN_INLINE
#endif
JAX_ATTN_CALLED float pow_f32(float a, float b) { return powf(a, b); }
JAX_ATTN_CALLED float sin_f32(float a) { return sinf(a); }
JAX_ATTN_CALLED float cos_f32(float a) { return cosf(a); }
#undef JAX_ATTN_CALLED

// `stop_gradient`, which matters where plain JAX differentiates a program's slope.
JAX_ATTN_INLINE float detach_f32(float a) { return a; }

JAX_ATTN_INLINE float tanh_f32(float a) {
#if defined(__CUDA_ARCH__)
  const float far = 1.0f - __fdividef(2.0f, 1.0f + quick_exp(2.0f * a));
  return fabsf(a) > TanhPolynomial::kLimit ? far : a * TanhPolynomial::over_argument(a * a);
#else
  return tanhf(a);
#endif
}

JAX_ATTN_INLINE float f32_from_s32(int a) { return float(a); }
JAX_ATTN_INLINE float f32_from_u32(int a) { return float(uint32_t(a)); }
JAX_ATTN_INLINE float f32_from_bits(int a) { return float_from(a); }
JAX_ATTN_INLINE int bits_from_f32(float a) { return bits_of(a); }

// These saturate, and make NaN zero.
JAX_ATTN_INLINE int s32_from_f32(float a) {
  return a >= 0x1p31f ? INT_MAX : a > -0x1p31f ? int(a) : a < 0.0f ? INT_MIN : 0;
}
JAX_ATTN_INLINE int u32_from_f32(float a) {
  return a >= 0x1p32f ? ~0u : a > 0.0f ? uint32_t(a) : 0;
}

JAX_ATTN_INLINE float round_to_bf16(float a) {
  return a != a ? a : float_from(round_off(bits_of(a), 16) << 16);
}

JAX_ATTN_INLINE float round_to_f16(float a) {
  if (!(fabsf(a) < 65520.0f)) return a * kInfinity;
  if (fabsf(a) < 0x1p-14f) return rintf(a * 0x1p24f) * 0x1p-24f;  // subnormal
  return float_from(round_off(bits_of(a), 13) << 13);
}

// Exported programs store an operation's place in this list, so it only grows at its end.
// clang-format off
#define JAX_ATTN_FOR_EACH_OPERATION(X)                                                             \
  X(not_bool) X(and_bool) X(or_bool)                                                               \
  X(add_s32) X(sub_s32) X(mul_s32) X(min_s32) X(max_s32) X(and_s32) X(or_s32) X(xor_s32)           \
  X(popcount_s32) X(clz_s32) X(div_s32) X(rem_s32) X(div_u32) X(rem_u32)                           \
  X(shl_s32) X(shr_s32) X(shr_u32)                                                                 \
  X(eq_s32) X(lt_s32) X(lt_u32) X(eq_f32) X(lt_f32) X(le_f32) X(select_s32) X(select_f32)          \
  X(add_f32) X(sub_f32) X(mul_f32) X(div_f32) X(rem_f32) X(pow_f32) X(min_f32) X(max_f32)          \
  X(neg_f32) X(abs_f32) X(floor_f32) X(rint_f32) X(sqrt_f32) X(exp_f32) X(expm1_f32) X(log_f32)    \
  X(log1p_f32) X(sin_f32) X(cos_f32) X(erf_f32) X(detach_f32) X(tanh_f32)                          \
  X(f32_from_s32) X(f32_from_u32) X(f32_from_bits) X(bits_from_f32) X(s32_from_f32)                \
  X(u32_from_f32) X(round_to_bf16) X(round_to_f16)
// clang-format on

}  // namespace jax_attn::op
