// What lets one header serve the host compiler and the device compilers.
#pragma once

#include <cstdint>
#include <type_traits>

// Inlining is forced on the host too. The CPU kernels are compiled once per instruction set, and
// the linker would be free to give every caller an out-of-line AVX-512 copy.
#if defined(__CUDACC__)
#define JAX_ATTN_INLINE __host__ __device__ __forceinline__
#define JAX_ATTN_DEVICE __device__ __forceinline__
#define JAX_ATTN_NO_UNROLL _Pragma("unroll 1")
#elif defined(__HIP__)
#define JAX_ATTN_INLINE __attribute__((host, device, always_inline)) inline
#define JAX_ATTN_DEVICE __attribute__((device, always_inline)) inline
#define JAX_ATTN_NO_UNROLL _Pragma("unroll 1")
#else
#define JAX_ATTN_INLINE __attribute__((always_inline)) inline
#if defined(JAX_ATTN_INSTRUCTION_SET)
#define JAX_ATTN_DEVICE JAX_ATTN_INLINE
#else
#define JAX_ATTN_DEVICE inline
#endif
#define JAX_ATTN_NO_UNROLL
#endif

#if defined(__HIP__)
// The kernels are compiled without ROCm's headers and device library.
JAX_ATTN_DEVICE float fabsf(float x) { return __builtin_fabsf(x); }
JAX_ATTN_DEVICE float expf(float x) { return __builtin_amdgcn_exp2f(x * 1.442695041f); }
JAX_ATTN_DEVICE float logf(float x) { return __builtin_amdgcn_logf(x) * 0.6931471806f; }

// The second term makes up for the rounding of the sum.
JAX_ATTN_DEVICE float log1pf(float x) {
  const float sum = 1.0f + x;
  return logf(sum) + (x - (sum - 1.0f)) / sum;
}
#endif

namespace jax_attn {

// Stands in for a member that a kernel does not need.
struct Absent {};

template <bool kPresent, class T>
using OnlyIf = std::conditional_t<kPresent, T, Absent>;

inline constexpr float kInfinity = __builtin_bit_cast(float, 0x7f800000);
inline constexpr float kLog2E = 1.4426950408889634f;
inline constexpr float kLn2 = 0.6931471805599453f;

template <class T>
JAX_ATTN_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
JAX_ATTN_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
JAX_ATTN_INLINE constexpr T clamp(T value, T low, T high) {
  return lesser(greater(value, low), high);
}

template <class T>
JAX_ATTN_INLINE constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
JAX_ATTN_INLINE constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

// On a GPU, as exact as the softmax's own exponentials.
JAX_ATTN_INLINE float quick_exp(float x) {
#if defined(__CUDA_ARCH__)
  return __expf(x);
#elif defined(__HIP_DEVICE_COMPILE__)
  return expf(x);
#else
  return __builtin_expf(x);
#endif
}

// Rounded once on a GPU, and on a CPU that has the instruction.
JAX_ATTN_INLINE float multiply_add(float a, float b, float c) {
#if defined(__CUDA_ARCH__)
  return fmaf(a, b, c);
#else
  return a * b + c;
#endif
}

JAX_ATTN_INLINE int count_ones(uint32_t bits) {
#if defined(__CUDA_ARCH__)
  return __popc(bits);
#else
  return __builtin_popcount(bits);
#endif
}

JAX_ATTN_INLINE int count_ones(uint64_t bits) {
  return count_ones(static_cast<uint32_t>(bits)) + count_ones(static_cast<uint32_t>(bits >> 32));
}

// Of a word that is not zero.
JAX_ATTN_INLINE int leading_zeros(uint32_t bits) {
#if defined(__CUDA_ARCH__)
  return __clz(bits);
#else
  return __builtin_clz(bits);
#endif
}

}  // namespace jax_attn
