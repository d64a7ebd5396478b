// How a KV cache is stored: where its rows lie, and in which format.
//
// A row is the channels of one head of one token. docs/serving.md defines the formats.
#pragma once

#include <cstdint>

#include "core/portability.h"

namespace jax_attn {

enum class CacheFormat { kUnquantised, kFloat8, kInt8, kNvFloat4 };

// The channels of an NVFP4 row that share a scale.
inline constexpr int kNvFloat4Block = 16;

// Of one token. A contiguous cache has a pool for each entry of the batch, of a single page.
struct CachePlace {
  int pool;
  int page;
  int slot;
};

// In rows. That of an axis along which an array is broadcast is zero.
struct RowStrides {
  uint32_t pool;
  uint32_t page;
  uint32_t slot;
  uint32_t head;

  JAX_ATTN_INLINE int row_of(CachePlace place, int head_index) const {
    return place.pool * pool + place.page * page + place.slot * slot + head_index * head;
  }
};

// Of the keys or of the values.
struct Quantisation {
  CacheFormat format;

  // A row of these is one float or, in NVFP4, an E4M3 for each block.
  const void* scales;
  RowStrides scale_strides;

  JAX_ATTN_INLINE explicit operator bool() const { return format != CacheFormat::kUnquantised; }

  JAX_ATTN_INLINE int row_bytes(int channels, int element_bytes) const {
    if (format == CacheFormat::kUnquantised) return channels * element_bytes;
    return format == CacheFormat::kNvFloat4 ? channels / 2 : channels;
  }

  // For a GPU kernel, which copies rows in 16 bytes and their scales in 4.
  JAX_ATTN_INLINE int head_size_multiple() const {
    return format == CacheFormat::kNvFloat4 ? 4 * kNvFloat4Block : *this ? 16 : 8;
  }
};

// Which of a sequence's new tokens see which: (sequences, size, size) booleans.
struct DraftMask {
  const uint8_t* sees;
  int size;

  JAX_ATTN_INLINE explicit operator bool() const { return sees != nullptr; }

  JAX_ATTN_INLINE const uint8_t* row(int sequence, int query) const {
    return sees + (int64_t{sequence} * size + query) * size;
  }
};

}  // namespace jax_attn
