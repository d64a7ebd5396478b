// The model of cpp/cuda/device/ptx/math.h. The approximate instructions are correctly rounded here.
#pragma once

#include <cfloat>
#include <cstdint>
#include <type_traits>

#include "core/element.h"
#include "cuda/device/ptx/thread.h"

namespace jax_attn::sim {

// The NaN that stands in an accumulator while wgmma owns it. Arithmetic passes its payload on.
inline constexpr uint32_t kUnfinishedBits = 0x7fd5a5a5;

inline constexpr uint32_t kTf32Bits = 0xffffe000;

[[noreturn]] void report_unfinished_value();

inline float finished(float x) {
  if ((__builtin_bit_cast(uint32_t, x) << 1) == kUnfinishedBits << 1) report_unfinished_value();
  return x;
}

inline float flush_to_zero(float x) {
  return __builtin_fabsf(x) < FLT_MIN ? __builtin_copysignf(0.0f, x) : x;
}

inline uint32_t round_to_bfloat16(float x) {
  const uint32_t bits = __builtin_bit_cast(uint32_t, x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline uint32_t round_to_float8(float x) {
  if (x != x) return 0x7f;
  const uint32_t sign = __builtin_signbit(x) ? 0x80 : 0;
  const float magnitude = __builtin_fminf(__builtin_fabsf(x), Float8::kLargest);
  const int exponent = magnitude < 0x1p-6f ? -6 : __builtin_ilogbf(magnitude);
  const int units = __builtin_rintf(__builtin_ldexpf(magnitude, 3 - exponent));
  return sign | ((exponent + 6) * 8 + units);
}

inline float widen_float8(uint8_t bits) {
  const uint32_t magnitude = bits & 0x7f;
  const float value = magnitude == 0x7f ? __builtin_nanf("")
                      : magnitude < 8   ? magnitude * 0x1p-9f
                                        : __builtin_bit_cast(float, (magnitude + (120 << 3)) << 20);
  return bits & 0x80 ? -value : value;
}

}  // namespace jax_attn::sim

namespace jax_attn::ptx {

inline float exp2(float x) { return sim::flush_to_zero(__builtin_exp2f(sim::finished(x))); }
inline float log2(float x) { return __builtin_log2f(sim::flush_to_zero(x)); }
inline float reciprocal(float x) { return sim::flush_to_zero(1.0f / sim::flush_to_zero(x)); }
inline float reciprocal_square_root(float x) { return 1.0 / __builtin_sqrt(x); }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }

inline float add_unfused(float a, float b) {
  asm("" : "+m"(a), "+m"(b));
  return a + b;
}

inline float max(float a, float b) { return sim::finished(a) != a || sim::finished(b) > a ? b : a; }
inline float min(float a, float b) { return -max(-a, -b); }

inline float max_as_integers(float a, float b, float c) {
  const auto larger = [](float x, float y) {
    return __builtin_bit_cast(int, sim::finished(x)) > __builtin_bit_cast(int, sim::finished(y))
               ? x
               : y;
  };
  return larger(larger(a, b), c);
}

inline uint32_t bits_of(float value) { return __builtin_bit_cast(uint32_t, value); }
inline float float_from(uint32_t bits) { return __builtin_bit_cast(float, bits); }

inline void set_bits_if(bool condition, uint32_t& word, uint32_t bits) { word |= condition * bits; }

inline uint32_t round_to_tf32(uint32_t bits) {
  constexpr uint32_t kHalfUnit = 0x1000, kNan = 0x7fffffff;
  return (float_from(bits) != float_from(bits) ? kNan : bits + kHalfUnit) & sim::kTf32Bits;
}

template <class Element>
uint32_t pack(float low, float high) {
  const auto round = [](float x) -> uint32_t {
    if constexpr (std::is_same_v<Element, BFloat16>) return sim::round_to_bfloat16(x);
    return __builtin_bit_cast(uint16_t, static_cast<_Float16>(x));
  };
  return round(sim::finished(low)) | round(sim::finished(high)) << 16;
}

inline uint32_t pack_float8(float a, float b, float c, float d) {
  const auto round = [](float x) { return sim::round_to_float8(sim::finished(x)); };
  return round(a) | round(b) << 8 | round(c) << 16 | round(d) << 24;
}

// As before Ada, since a GPU at hand can show the other.
inline constexpr bool kWidensFloat8 = false;

inline uint32_t widen_float8(uint32_t word, int half) {
  return pack<Float16>(sim::widen_float8(word >> 16 * half),
                       sim::widen_float8(word >> (16 * half + 8)));
}

template <class Element>
float widen(uint32_t pair, int half = 0) {
  const uint16_t bits = pair >> 16 * half;
  if constexpr (std::is_same_v<Element, BFloat16>) {
    return __builtin_bit_cast(float, uint32_t{bits} << 16);
  }
  return __builtin_bit_cast(_Float16, bits);
}

template <class Element>
uint32_t add_pairs(uint32_t a, uint32_t b) {
  return pack<Element>(widen<Element>(a, 0) + widen<Element>(b, 0),
                       widen<Element>(a, 1) + widen<Element>(b, 1));
}

template <class Element>
uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  // XLA's threads take a subnormal float for zero.
  const auto exact = [](uint32_t pair, int half) -> double {
    const uint16_t bits = pair >> 16 * half;
    if (!std::is_same_v<Element, BFloat16> || bits & 0x7f80) return widen<Element>(bits);
    return (bits & 0x7f) * (bits & 0x8000 ? -0x1p-133 : 0x1p-133);
  };
  return pack<Element>(exact(a, 0) * exact(b, 0), exact(a, 1) * exact(b, 1));
}

inline uint32_t select_bits(uint32_t mask, uint32_t set, uint32_t clear) {
  return (set & mask) | (clear & ~mask);
}

inline uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const uint8_t byte = (uint64_t{high} << 32 | low) >> 8 * (selector & 7);
    word |= (selector & 8 ? 0xffu * (byte >> 7) : byte) << 8 * i;
  }
  return word;
}

inline uint16_t exp2_bfloat16(uint16_t bits) {
  return sim::round_to_bfloat16(exp2(widen<BFloat16>(bits)));
}

inline uint32_t exp2_bfloat16_pair(uint32_t bits) {
  return exp2_bfloat16(bits) | uint32_t{exp2_bfloat16(bits >> 16)} << 16;
}

}  // namespace jax_attn::ptx
