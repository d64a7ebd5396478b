// A slab of a quantised cache on its way through shared memory. Each lane converts one key's row.
//
// Every format converts exactly. The scale of a row of values is applied here, before it is
// rounded. That of a key is left for its scores, since rounding a key with a large offset would
// show in them.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/device/mma/shared_tile.h"
#include "cuda/device/serving/key_source.h"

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

template <bool kIsScaled>
struct Float8Row {
  float scale;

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

  JAX_ATTN_DEVICE explicit Int8Row(float whole)
      : scale(kIsFused ? ptx::float_from(ptx::bits_of(whole) & ~0x1ffu) : whole) {}

  JAX_ATTN_DEVICE float operator()(uint32_t word, int index) const {
    const float raised =
        ptx::float_from(ptx::permute_bytes(word ^ 0x80808080, 0x47000000, 0x7404 | index << 4));
    return kIsFused ? ptx::fma(raised, scale, -kZero * scale) : (raised - kZero) * scale;
  }

  float scale;
};

// Eight E2M1 as four pairs of a 16-bit type, times a scale that is given as such a pair.
template <class Half>
JAX_ATTN_DEVICE void widen_float4(uint32_t word, uint32_t scales, uint32_t (&pairs)[4]) {
  // Its three bits become the last two of the exponent and the first of the fraction. That leaves
  // the difference of the exponents' biases: 2^126 or 2^14.
  constexpr bool kIsBFloat16 = std::is_same_v<Half, BFloat16>;
  constexpr int kShift = kIsBFloat16 ? 6 : 9;
  constexpr uint32_t kRebias = kIsBFloat16 ? 0x7e807e80 : 0x74007400;
  const uint32_t even = word & 0x0f0f0f0f, odd = word >> 4 & 0x0f0f0f0f;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t codes = ptx::permute_bytes(even, odd, 0x8480 + 0x0101 * i);
    const uint32_t tiny = (codes << kShift | codes << 12) & (0x00070007u << kShift | 0x80008000);
    pairs[i] = ptx::multiply_pairs<Half>(ptx::multiply_pairs<Half>(tiny, kRebias), scales);
  }
}

template <class Element, int kHeadSize>
class StagedSlab {
 public:
  JAX_ATTN_DEVICE void start(ptx::CachePolicy policy, const Problem& problem,
                             const ServingTask& task, const CacheArray& array, LaneKey key) {
    const Quantisation& quantisation = array.quantisation;
    const int row = key.row(problem, task);
    const int64_t scale_row =
        quantisation.scale_strides.row_of(key.place(problem, task), task.key_head);
    const uint32_t* const scales = static_cast<const uint32_t*>(quantisation.scales);
    if (quantisation.format != CacheFormat::kNvFloat4) {
      copy_rows<uint8_t, kSlabKeys, kHeadSize>(policy, bytes_, 0, array.data, array.row_bytes, row);
      if (scales)
        ptx::copy_async<4>(ptx::shared_address(scales_ + warp::lane()), scales + scale_row,
                           key.is_live());
      return;
    }
    copy_rows<uint8_t, kSlabKeys, kHeadSize / 2>(policy, blocks_.pairs, 0, array.data,
                                                 array.row_bytes, row);
    const int words = array.row_bytes / (kPanelChannels / 2);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      ptx::copy_async<4>(ptx::shared_address(blocks_.scales[panel] + warp::lane()),
                         scales + scale_row * words + panel, key.is_live() && panel < words);
    }
  }

  // Once the whole warp's copies have landed. Returns the factor that is left for a key's scores.
  template <class Tile>
  JAX_ATTN_DEVICE float convert(const Quantisation& quantisation, CacheSide side, Tile& tile,
                                int first_row) const {
    const uint32_t lane = warp::lane();
    const Target<Tile> target{tile, first_row + lane};
    if (quantisation.format == CacheFormat::kNvFloat4) return convert_blocks(lane, target), 1.0f;
    const float scale = quantisation.scales ? ptx::load_shared(scales_ + lane) : 1.0f;
    if (quantisation.format == CacheFormat::kInt8) {
      convert_bytes(lane, Int8Row<Element>(side == kKeys ? 1.0f : scale), target);
    } else if (side == kKeys) {
      convert_bytes(lane, Float8Row<false>{}, target);
    } else {
      convert_bytes(lane, Float8Row<true>{scale}, target);
    }
    return scale;
  }

 private:
  // A row is converted so many channels at a time, whose scales in NVFP4 fill a word.
  static constexpr int kPanelChannels = 4 * kNvFloat4Block, kPanels = kHeadSize / kPanelChannels;

  // One row of a tile, which takes eight channels at a time.
  template <class Tile>
  struct Target {
    Tile& tile;
    uint32_t row;

    JAX_ATTN_DEVICE void store(uint32_t column, const float (&values)[8]) const {
      constexpr int kChunkElements = warp::kChunkElements<Element>;
#pragma unroll
      for (int first = 0; first < 8; first += kChunkElements) {
        uint32_t words[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if constexpr (sizeof(Element) == 2) {
            words[i] = ptx::pack<Element>(values[2 * i], values[2 * i + 1]);
          } else {
            words[i] = ptx::bits_of(values[first + i]);
          }
        }
        ptx::store_shared_words(tile.chunk_address(row, column + first), words);
      }
    }

    // For a tile of floats they are bfloat16.
    JAX_ATTN_DEVICE void store(uint32_t column, const uint32_t (&pairs)[4]) const {
      if constexpr (sizeof(Element) == 2) {
        ptx::store_shared_words(tile.chunk_address(row, column), pairs);
      } else {
        float values[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] = warp::unpack<BFloat16>(pairs, i);
        store(column, values);
      }
    }
  };

  template <class Row, class Tile>
  JAX_ATTN_DEVICE void convert_bytes(uint32_t lane, Row value_of, Target<Tile> target) const {
    constexpr int kChunks = kPanelChannels / warp::kChunkBytes;
#pragma unroll 1
    for (uint32_t panel = 0; panel < kPanels; ++panel) {
      uint32_t words[kChunks][4];
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk)
        ptx::load_shared_words(words[chunk], bytes_.cursor(lane, panel * kChunks + chunk).address);
#pragma unroll
      for (int first = 0; first < kPanelChannels; first += 8) {
        float values[8];
#pragma unroll
        for (int i = 0; i < 8; ++i)
          values[i] = value_of(words[first / 16][(first % 16 + i) / 4], i % 4);
        target.store(panel * kPanelChannels + first, values);
      }
    }
  }

  template <class Tile>
  JAX_ATTN_DEVICE void convert_blocks(uint32_t lane, Target<Tile> target) const {
    using Half = std::conditional_t<std::is_same_v<Element, Float16>, Float16, BFloat16>;
#pragma unroll 1
    for (uint32_t panel = 0; panel < kPanels; ++panel) {
      const uint32_t scales = ptx::load_shared(blocks_.scales[panel] + lane);
      uint32_t words[2][4];
#pragma unroll
      for (int chunk = 0; chunk < 2; ++chunk)
        ptx::load_shared_words(words[chunk], blocks_.pairs.cursor(lane, 2 * panel + chunk).address);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float scale = Float8Row<false>{}(scales, i / 2);
        uint32_t pairs[4];
        widen_float4<Half>(words[i / 4][i % 4], ptx::pack<Half>(scale, scale), pairs);
        target.store(panel * kPanelChannels + 8 * i, pairs);
      }
    }
  }

  struct Blocks {
    mma::SharedTile<uint8_t, kSlabKeys, kHeadSize / 2> pairs;
    uint32_t scales[kPanels][kSlabKeys];
  };

  union {
    mma::SharedTile<uint8_t, kSlabKeys, kHeadSize> bytes_;
    Blocks blocks_;
  };
  float scales_[kSlabKeys];
};

// The factors that `convert` leaves for a tile of keys, so ordered that a thread loads four at
// once.
template <int kTileKeys>
class alignas(16) KeyScales {
 public:
  JAX_ATTN_DEVICE void set(uint32_t key, float scale) {
    scales_[key / 16 * 16 + key % 8 / 2 * 4 + key / 8 % 2 * 2 + key % 2] = scale;
  }

  JAX_ATTN_DEVICE void apply(warp::Accumulator<kTileKeys>& scores) const {
    const float4* const own = reinterpret_cast<const float4*>(scales_) + warp::lane_in_quad();
#pragma unroll
    for (int column = 0; column < kTileKeys / warp::kQuadLanes; column += 4) {
      const float4 four = ptx::load_shared(own + column);
#pragma unroll
      for (int row = 0; row < warp::kThreadRows; ++row) {
        scores.at(row, column) *= four.x, scores.at(row, column + 1) *= four.y;
        scores.at(row, column + 2) *= four.z, scores.at(row, column + 3) *= four.w;
      }
    }
  }

 private:
  float scales_[kTileKeys];
};

}  // namespace jax_attn::serving
