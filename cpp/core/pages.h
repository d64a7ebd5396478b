// A cache that is cut into pages, which lie in any order in one pool.
#pragma once

#include <cstdint>

#include "core/divisor.h"
#include "core/portability.h"

namespace jax_attn {

struct Pages {
  // The decoding kernels take only pages of a multiple of this, and TMA copies so many tokens.
  static constexpr int kSizeMultiple = 16;

  const int32_t* table;  // (sequences, per_entry)
  int per_entry;
  int size;   // in tokens
  int count;  // in the pool
  Divisor by_size = size > 0 ? Divisor::of(size) : Divisor{};

  JAX_ATTN_INLINE explicit operator bool() const { return table != nullptr; }

  JAX_ATTN_INLINE int id_at(int batch, uint32_t position) const {
    return table[int64_t{batch} * per_entry + position / size];
  }

  // Among the pool's tokens. An id out of range acts as the nearest that exists.
  JAX_ATTN_INLINE int row_of(int id, uint32_t position) const {
    return clamp(id, 0, count - 1) * size + position % size;
  }
};

}  // namespace jax_attn
