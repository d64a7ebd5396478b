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
#include "cuda/device/serving/widening.h"

namespace jax_attn::serving {

template <class Element, int kHeadSize>
class StagedSlab {
 public:
  JAX_ATTN_DEVICE void start(const KeySource& source, KeySource::Key key, CacheFormat format) {
    const uint32_t* const scales = static_cast<const uint32_t*>(source.array.quantisation.scales);
    const bool is_live = key.slot != kNoRow;
    if (format != CacheFormat::kNvFloat4) {
      source.copy_slab<uint8_t, kHeadSize>(key, bytes_);
      return ptx::copy_async<4>(ptx::shared_address(scales_ + source.lane),
                                scales + source.scale_row_of(key), is_live);
    }
    source.copy_slab<uint8_t, kHeadSize / 2>(key, blocks_.pairs);
    const uint32_t words = uint32_t(source.array.row_bytes) / (kPanelChannels / 2);
    const uint32_t* const own = scales + uint64_t{source.scale_row_of(key)} * words;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      ptx::copy_async<4>(ptx::shared_address(blocks_.scales[panel] + source.lane), own + panel,
                         is_live && panel < int(words));
    }
  }

  // Once the whole warp's copies have landed. Returns the factor that is left for a key's scores.
  template <class Tile>
  JAX_ATTN_DEVICE float convert(const Quantisation& quantisation, CacheSide side, uint32_t lane,
                                Tile& tile, int first_row) const {
    const Target<Tile> target{tile, first_row + lane};
    if (quantisation.format == CacheFormat::kNvFloat4) return convert_blocks(lane, target), 1.0f;
    const float scale = ptx::load_shared(scales_ + lane);
    if (quantisation.format == CacheFormat::kInt8) {
      convert_bytes(lane, Int8Row<Element>(side == kKeys ? 1.0f : scale), target);
    } else if (side == kKeys) {
      convert_bytes(lane, Float8Row<false>{}, target);
    } else {
      convert_bytes(lane, Float8Row<true>{scale}, target);
    }
    return scale;
  }

  // For a kernel that converts in its registers instead. A chunk is 16 bytes of a key's row.
  template <CacheFormat kFormat>
  JAX_ATTN_DEVICE auto first_chunk(uint32_t key) const {
    if constexpr (kFormat == CacheFormat::kNvFloat4) {
      return blocks_.pairs.cursor(key, 0);
    } else {
      return bytes_.cursor(key, 0);
    }
  }
  JAX_ATTN_DEVICE const float* row_scales() const { return scales_; }
  JAX_ATTN_DEVICE const uint32_t* block_scales(int panel) const { return blocks_.scales[panel]; }

  // A row is converted so many channels at a time, whose scales in NVFP4 fill a word.
  static constexpr int kPanelChannels = 4 * kNvFloat4Block, kPanels = kHeadSize / kPanelChannels;

 private:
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
      const auto load = [&](int chunk) {
        ptx::load_shared_words(words[chunk], bytes_.cursor(lane, panel * kChunks + chunk).address);
      };
      load(0);
#pragma unroll
      for (int first = 0; first < kPanelChannels; first += 8) {
        if (first % 16 == 0 && first / 16 + 1 < kChunks) load(first / 16 + 1);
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
        Float4Pairs<Half>::widen(words[i / 4][i % 4], ptx::pack<Half>(scale, scale), pairs);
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

  // Of the factors from `key`, a multiple of 16.
  JAX_ATTN_DEVICE uint32_t address_of(int key) const { return ptx::shared_address(scales_ + key); }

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
