// The operands that act on single scores: a bias, a boolean mask and dropout.
#pragma once

#include <cstdint>

#include "core/divisor.h"
#include "core/element.h"
#include "core/portability.h"
#include "core/visibility.h"

namespace jax_attn {

// The shape of an array that stands for all of (batch, heads, queries, keys). Each of its last
// three axes is whole or 1. Its batch axis divides the batch, which is what `vmap` makes of a 1.
struct Broadcast {
  int batch;
  int heads;
  int rows;
  int columns;
  int sharers;  // consecutive entries of the batch that read one of this array's

  JAX_ATTN_INLINE int row_stride() const { return rows > 1 ? columns : 0; }
  JAX_ATTN_INLINE int column_stride() const { return columns > 1 ? 1 : 0; }

  JAX_ATTN_INLINE int64_t plane(int batch_index, int head) const {
    // The usual cases spare a GPU the division.
    const int entry = batch == 1 ? 0 : sharers == 1 ? batch_index : batch_index / sharers;
    return int64_t{entry} * heads + (heads > 1 ? head : 0);
  }

  JAX_ATTN_INLINE int64_t plane_offset(int batch_index, int head) const {
    return plane(batch_index, head) * rows * columns;
  }
};

struct Bias {
  const void* data;
  ElementType type;
  Broadcast shape;

  JAX_ATTN_INLINE explicit operator bool() const { return data != nullptr; }

  // Whether any of `count` evenly spaced elements is -1000 or lower. Additive masks are, and no
  // learned bias comes near. The bits of negative floats grow with their magnitude, and those of a
  // float32 begin as a bfloat16.
  JAX_ATTN_INLINE bool masks_any(int64_t first, int64_t stride, int count) const {
    constexpr uint32_t kLimitInFloat16 = 0xe3d0, kLimitInBFloat16 = 0xc47a;
    const int is_wide = type == ElementType::kFloat32;
    const uint16_t* upper_half = static_cast<const uint16_t*>(data) + is_wide + (first << is_wide);
    uint32_t largest = 0;
    for (int i = 0; i < count; ++i, upper_half += stride << is_wide)
      largest = greater<uint32_t>(largest, *upper_half);
    return largest >= (type == ElementType::kFloat16 ? kLimitInFloat16 : kLimitInBFloat16);
  }
};

inline constexpr int kWordBits = 32;

// A bit stands for one score, or for a block of them. The first key has the lowest bit, and a mask
// that is the same for all keys fills one word.
struct BitMask {
  const uint32_t* words;
  Broadcast shape;        // its rows are those of bits, and its columns are words
  Divisor block_queries;  // of one bit
  int key_shift;          // a bit has 2^key_shift keys: one, or a multiple of 32

  struct Row {
    const BitMask& mask;
    const uint32_t* words;

    // From the first row.
    JAX_ATTN_INLINE Row down(int query) const {
      return {mask, words + int64_t{mask.block_queries.divide(query)} * mask.shape.row_stride()};
    }

    // 1 or 0, for a key that exists.
    JAX_ATTN_INLINE uint32_t at(uint32_t key) const {
      const uint32_t bit = key >> mask.key_shift;
      return words[lesser<uint32_t>(bit / kWordBits, last())] >> bit % kWordBits & 1;
    }

    // The bits of 32 keys from any position. Those of keys that do not exist are arbitrary.
    JAX_ATTN_INLINE uint32_t from(int key) const {
      const uint64_t low = around(key), high = around(key + kWordBits);
      return static_cast<uint32_t>((high << kWordBits | low) >> (key & (kWordBits - 1)));
    }

    JAX_ATTN_INLINE int last() const { return mask.shape.columns - 1; }

    // Likewise, from the multiple of 32 that is at or below `key`.
    JAX_ATTN_INLINE uint32_t around(int key) const {
      const int bit = key >> mask.key_shift;  // rounds down, where a division would round to zero
      const uint32_t word = words[clamp(bit >> 5, 0, last())];
      return mask.key_shift ? 0u - (word >> (bit & (kWordBits - 1)) & 1) : word;
    }
  };

  JAX_ATTN_INLINE explicit operator bool() const { return words != nullptr; }

  JAX_ATTN_INLINE Row first_row(int batch, int head) const {
    return {*this, words + shape.plane_offset(batch, head)};
  }
};

// Which blocks of a mask show any score, and which show all. Tiles are judged by these alone. A
// mask that is made of whole blocks is both.
struct BlockSummary {
  BitMask shown;
  BitMask full;

  JAX_ATTN_INLINE explicit operator bool() const { return bool(shown); }
};

// The low `count` bits, for a count from 0 to 32.
JAX_ATTN_INLINE constexpr uint32_t low_bits(int count) {
  return static_cast<uint32_t>((uint64_t{1} << count) - 1);
}

// A bit for each of these positions that lies among the first `kSize`.
template <int kSize>
JAX_ATTN_INLINE uint32_t bits_in(Interval positions) {
  const auto below = [](int count) {
    const int own = clamp(count, 0, kSize);
    return kSize < kWordBits ? (1u << own) - 1 : low_bits(own);
  };
  return below(positions.end) & ~below(positions.begin);
}

// Every query of every head, and every key, comes with a random odd word. A weight stays if the
// product of the two words, modulo 2^32, exceeds a threshold. This multiplicative hash costs one
// instruction, whichever way a kernel holds the scores and wherever its tiles begin.
struct Dropout {
  const uint32_t* query_words;  // (batch, query heads, queries)
  const uint32_t* key_words;    // (batch, keys)
  uint32_t threshold;
  float gain;  // of the weights that stay; 1 without dropout

  JAX_ATTN_INLINE explicit operator bool() const { return query_words != nullptr; }
  JAX_ATTN_INLINE bool keeps(uint32_t a, uint32_t b) const { return a * b > threshold; }
};

}  // namespace jax_attn
