// Sixteen bytes of elements: the widest access that a thread can make.
#pragma once

#include <cstdint>

#include "cuda/ptx/math.h"
#include "cuda/ptx/memory.h"

namespace jax_attn::warp {

inline constexpr int kChunkBytes = 16;

template <class Element>
inline constexpr int kChunkElements = kChunkBytes / sizeof(Element);

template <class Element>
JAX_ATTN_DEVICE uint4 load_chunk(const void* array, int64_t offset) {
  const Element* const first = static_cast<const Element*>(array) + offset;
  return ptx::load_global(reinterpret_cast<const uint4*>(first));
}

// The `index`-th of the elements that are packed into `words`.
template <class Element>
JAX_ATTN_DEVICE float unpack(const uint32_t* words, int index) {
  if constexpr (sizeof(Element) == sizeof(float)) {
    return ptx::float_from(words[index]);
  } else {
    return ptx::widen<Element>(words[index / 2], index % 2);
  }
}

template <class Element>
JAX_ATTN_DEVICE float dot(uint4 a, uint4 b) {
  const uint32_t left[] = {a.x, a.y, a.z, a.w};
  const uint32_t right[] = {b.x, b.y, b.z, b.w};
  float sum = 0.0f;
#pragma unroll
  for (int i = 0; i < kChunkElements<Element>; ++i) {
    sum = ptx::fma(unpack<Element>(left, i), unpack<Element>(right, i), sum);
  }
  return sum;
}

}  // namespace jax_attn::warp
