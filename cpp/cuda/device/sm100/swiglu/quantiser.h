// Quantises the activations with a scale for each block. jax_attn/_spec/blocks.py gives the same
// bits.
#pragma once

#include "cuda/device/ptx/packed_math.h"
#include "cuda/device/sm100/swiglu/config.h"
#include "cuda/device/swiglu/row.h"

namespace jax_attn::sm100 {

using swiglu::Values;

// Of the block that neighbouring lanes have between them. A NaN counts as larger than infinity.
template <class Element>
JAX_ATTN_DEVICE uint32_t bits_of_largest(const Values& values) {
  uint32_t largest = 0;
  for (const float value : values.of) largest = greater(largest, ptx::bits_of(fabsf(value)));
#pragma unroll
  for (int distance = 1; distance < kScaledBlock<Element> / swiglu::kRun; distance *= 2) {
    largest = greater(largest, ptx::shuffle_xor(largest, distance));
  }
  return largest;
}

struct Quantised {
  uint32_t scale;
  uint2 words;  // in NVFP4, only the first
};

// The scale is the least power of two, from 2^-126, under which the largest is at most 448.
JAX_ATTN_DEVICE Quantised quantise(MxFloat8, const Values& values, const float*) {
  constexpr uint32_t kInfinityBits = 0x7f800000, kUpToNextPower = 0x1fffff, kNaNScale = 0xff;
  constexpr int kFractionBits = 23, kLargestExponent = 8, kBias = 127;
  const uint32_t largest = bits_of_largest<MxFloat8>(values);
  const int exponent =
      greater(int((largest + kUpToNextPower) >> kFractionBits) - kLargestExponent, 1);
  const float factor = ptx::float_from((2 * kBias - exponent) << kFractionBits);
  const auto word = [&](int i) {
    return ptx::pack_float8(values.of[i] * factor, values.of[i + 1] * factor,
                            values.of[i + 2] * factor, values.of[i + 3] * factor);
  };
  return {largest < kInfinityBits ? exponent : kNaNScale, {word(0), word(4)}};
}

// One step of Newton's method makes a quotient exact wherever it is a tie.
JAX_ATTN_DEVICE Quantised quantise(NvFloat4, Values values, const float* gains) {
  constexpr float kLargest = 6.0f;
  for (float& value : values.of) value *= ptx::load_global(gains);
  const float largest = ptx::float_from(bits_of_largest<NvFloat4>(values));
  const uint32_t bits = ptx::pack_float8(largest * (1.0f / kLargest), 0.0f, 0.0f, 0.0f);
  const float scale = ptx::widen<Float16>(ptx::widen_float8(bits, 0));
  const float inverse = scale == 0.0f ? 0.0f : ptx::reciprocal(scale);
  const auto quotient = [&](int i) {
    const float value = lesser(fabsf(values.of[i]), 2 * kLargest * Float8::kLargest),
                estimate = value * inverse;
    return copysignf(ptx::fma(ptx::fma(-estimate, scale, value), inverse, estimate), values.of[i]);
  };
  uint32_t word = 0;
#pragma unroll
  for (int i = 0; i < swiglu::kRun; i += 2)
    word |= ptx::pack_float4(quotient(i), quotient(i + 1)) << 4 * i;
  return {bits, {word, 0}};
}

// All lanes go round together, for the shuffles. Past the row's end they fill its last tile of
// scales.
template <class Element>
JAX_ATTN_DEVICE void run_kernel(ActivateInBlocks<Element>, const QuantiserParams& params) {
  constexpr int kBlock = kScaledBlock<Element>;
  const swiglu::Row row(params.call, ptx::shared_storage<swiglu::Storage>());
  const int channels = params.call.channels, tiles = ScaleTile::across(channels, kBlock);
  ScaleTile* const scales =
      params.target.scales + int64_t{ptx::block_index() / ScaleTile::kRows} * tiles;
#pragma unroll 2
  for (int first = 0; first < channels; first += swiglu::kThreads * swiglu::kRun) {
    const int channel = first + ptx::thread_index() * swiglu::kRun, block = channel / kBlock;
    const Quantised own =
        quantise(Element{}, channel < channels ? row.activations(channel) : Values{}, params.gains);
    if (channel % kBlock == 0 && block < tiles * ScaleTile::kBlocks) {
      scales[block / ScaleTile::kBlocks].at(ptx::block_index() % ScaleTile::kRows,
                                            block % ScaleTile::kBlocks) = own.scale;
    }
    if (channel >= channels) continue;
    uint8_t* const target =
        params.target.values + (row.offset() + channel) * kElementBits<Element> / 8;
    if constexpr (std::is_same_v<Element, MxFloat8>) {
      ptx::store_global(reinterpret_cast<uint2*>(target), own.words);
    } else {
      ptx::store_global(reinterpret_cast<uint32_t*>(target), own.words.x);
    }
  }
}

}  // namespace jax_attn::sm100
