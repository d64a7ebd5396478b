// From the formats of a cache to floats, in few instructions. All of it is exact but the scaling.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/device/ptx/math.h"

namespace jax_attn::serving {

// The low (0) or the high (1) two E4M3 of a word, as a pair of float16.
JAX_ATTN_DEVICE uint32_t float8_as_float16(uint32_t word, int half) {
  if constexpr (ptx::kWidensFloat8) {
    return ptx::widen_float8(word, half);
  } else {
    // Moved into a float16's fields, it is 256 times too small. Only NaN's magnitude carries over.
    const uint32_t bytes = ptx::permute_bytes(word, 0, half == 0 ? 0x1404 : 0x3424);
    const uint32_t magnitudes = bytes >> 1 & 0x3f803f80,
                   nans = (magnitudes + 0x00800080) & 0x40004000;
    return ptx::multiply_pairs<Float16>((bytes & 0x80008000) | magnitudes | nans, 0x5c005c00);
  }
}

// These two give one of the four bytes of a word, times its row's scale.
template <bool kIsScaled>
struct Float8Row {
  float scale = 1.0f;

  JAX_ATTN_DEVICE float operator()(uint32_t word, int index) const {
    const float value = ptx::widen<Float16>(float8_as_float16(word, index / 2), index % 2);
    return kIsScaled ? value * scale : value;
  }
};

// A byte with its sign bit flipped, in the fraction of 2^15, makes a float that is kZero too large.
template <class Element>
struct Int8Row {
  static constexpr float kZero = 32768 + 128;

  // One multiply-add does for 16-bit results: with 15 bits of the scale, kZero times it is exact.
  static constexpr bool kIsFused = sizeof(Element) == 2;

  JAX_ATTN_DEVICE Int8Row(float whole = 1.0f)
      : scale(kIsFused ? ptx::float_from(ptx::bits_of(whole) & ~0x1ffu) : whole) {}

  JAX_ATTN_DEVICE float operator()(uint32_t word, int index) const {
    const float raised =
        ptx::float_from(ptx::permute_bytes(word ^ 0x80808080, 0x47000000, 0x7404 | index << 4));
    return kIsFused ? ptx::fma(raised, scale, -kZero * scale) : (raised - kZero) * scale;
  }

  float scale;
};

// Bytes 0 and 2 of a word as a pair, or 1 and 3. A byte is its low seven bits less its eighth.
// Each of those goes into a number whose last place is worth 1, and in the difference that cancels.
template <class Half>
JAX_ATTN_DEVICE uint32_t int8_pair(uint32_t word, int first) {
  constexpr uint32_t kBase = std::is_same_v<Half, BFloat16> ? 0x43004300 : 0x64006400;
  word >>= 8 * first;
  return ptx::add_pairs<Half>(ptx::select_bits(0x007f007f, word, kBase),
                              ptx::select_bits(0x00800080, word, kBase | 0x80008000));
}

// E2M1 in a 16-bit type. Its three bits become the last two of the exponent and the first of the
// fraction, which leaves it too small by the difference of the exponents' biases.
template <class Half>
struct Float4Pairs {
  static constexpr bool kIsBFloat16 = std::is_same_v<Half, BFloat16>;
  static constexpr float kDeficit = kIsBFloat16 ? 0x1p126f : 0x1p14f;

  // The part of that which a scale cannot make up for without overflowing.
  static constexpr float kLeftOver = kIsBFloat16 ? 0x1p8f : 0x1p7f;

  // Of the `index`-th four bits, from 0 to 3, in each half of the word.
  JAX_ATTN_DEVICE static uint32_t tiny(uint32_t word, int index) {
    constexpr int kShift = kIsBFloat16 ? 6 : 9;
    const int place = index % 2 * 4;
    const uint32_t codes = word >> index / 2 * 8 & 0x000f000fu << place;
    const uint32_t magnitudes = codes << (kShift - place), signs = codes << (12 - place);
    // In bfloat16 the two do not overlap, and so are one product.
    return (kIsBFloat16 ? magnitudes + signs : magnitudes | signs) &
           (0x00070007u << kShift | 0x80008000);
  }

  // Two scales, by which `tiny` numbers become 1 / kLeftOver of what they mean.
  JAX_ATTN_DEVICE static uint32_t raised_scales(float low, float high) {
    return ptx::pack<Half>(low * (kDeficit / kLeftOver), high * (kDeficit / kLeftOver));
  }

  // All eight of a word in their order, times a pair of scales.
  JAX_ATTN_DEVICE static void widen(uint32_t word, uint32_t scales, uint32_t (&pairs)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t both = ptx::permute_bytes(word, word >> 4, 0x0400 + 0x0101 * i);
      pairs[i] = ptx::multiply_pairs<Half>(
          ptx::multiply_pairs<Half>(tiny(both, 0), ptx::pack<Half>(kDeficit, kDeficit)), scales);
    }
  }
};

}  // namespace jax_attn::serving
