// Sixteen bytes of elements: the widest access that a thread can make.
#pragma once

#include <cstdint>

#include "core/portability.h"
#include "cuda/device/ptx/math.h"
#include "cuda/device/ptx/memory.h"
#include "cuda/device/warp/sizes.h"

namespace jax_attn::warp {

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

// Neighbouring elements, from the widest loads that their alignment allows.
template <class Element, int kCount>
struct Run {
  static constexpr int kWords = kCount * sizeof(Element) / sizeof(uint32_t);
  static constexpr int kWordsALoad = lesser<int>(kWords, kChunkBytes / sizeof(uint32_t));

  uint32_t words[kWords / kWordsALoad][kWordsALoad];

  JAX_ATTN_DEVICE static Run at(const Element* first) {
    Run run;
#pragma unroll
    for (int i = 0; i < kWords / kWordsALoad; ++i) {
      ptx::load_global_words(run.words[i], first + i * kChunkElements<Element>);
    }
    return run;
  }

  JAX_ATTN_DEVICE float operator[](int index) const {
    return unpack<Element>(words[index / kChunkElements<Element>], index % kChunkElements<Element>);
  }
};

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
