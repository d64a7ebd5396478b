// Reads rows of a cache as floats, whatever its format.
#pragma once

#include <cstdint>

#include "core/cache_quantiser.h"
#include "core/requests.h"
#include "cpu/matrix.h"

namespace jax_attn::cpu {

namespace {

// The keys or the values.
template <class Element>
struct CacheRows {
  const Problem& problem;
  const void* data;
  const Quantisation& quantisation;
  int channels;

  void prefetch(CachePlace place, int head) const {
    constexpr int kLineBytes = 64;
    for (int i = 0; i < row_bytes(); i += kLineBytes)
      __builtin_prefetch(row(place, head) + i, 0, 2);
  }

  void read(CachePlace place, int head, float* __restrict floats) const {
    const uint8_t* const bytes = row(place, head);
    const int64_t scale_row = quantisation.scale_strides.row_of(place, head);
    if (!quantisation) {
      for (int i = 0; i < channels; ++i)
        floats[i] = widen(reinterpret_cast<const Element*>(bytes)[i]);
    } else if (quantisation.format == CacheFormat::kNvFloat4) {
      read_blocks(bytes,
                  static_cast<const uint8_t*>(quantisation.scales) +
                      scale_row * (channels / kNvFloat4Block),
                  floats);
    } else {
      const float scale = static_cast<const float*>(quantisation.scales)[scale_row];
      if (quantisation.format == CacheFormat::kFloat8) {
        for (int i = 0; i < channels; ++i) floats[i] = cache_format::from_float8(bytes[i]) * scale;
      } else {
        for (int i = 0; i < channels; ++i) floats[i] = static_cast<int8_t>(bytes[i]) * scale;
      }
    }
  }

 private:
  int row_bytes() const { return quantisation.row_bytes(channels, sizeof(Element)); }

  const uint8_t* row(CachePlace place, int head) const {
    return static_cast<const uint8_t*>(data) +
           int64_t{problem.cache_strides.row_of(place, head)} * row_bytes();
  }

  void read_blocks(const uint8_t* pairs, const uint8_t* scales, float* __restrict floats) const {
    float values[16];
    for (int code = 0; code < 16; ++code) values[code] = cache_format::from_float4(code);
    for (int first = 0; first < channels; first += kNvFloat4Block) {
      const float scale = cache_format::from_float8(scales[first / kNvFloat4Block]);
      for (int i = first; i < first + kNvFloat4Block; i += 2) {
        floats[i] = values[pairs[i / 2] & 0xf] * scale;
        floats[i + 1] = values[pairs[i / 2] >> 4] * scale;
      }
    }
  }
};

}  // namespace

}  // namespace jax_attn::cpu
