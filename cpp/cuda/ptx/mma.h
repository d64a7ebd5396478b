// A warp's matrix product: D (16 x 8, f32) += A (16 x 32 bytes) * B (32 bytes x 8).
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/element.h"
#include "cuda/ptx/thread.h"

namespace jax_attn::ptx {

// Of a float, the tensor cores read the upper 19 bits: TF32.
template <class Element>
JAX_ATTN_DEVICE void mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define JAX_ATTN_MMA(SHAPE, TYPE)                                            \
  asm("mma.sync.aligned." SHAPE ".row.col.f32." TYPE "." TYPE                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<Element, BFloat16>) {
    JAX_ATTN_MMA("m16n8k16", "bf16");
  } else if constexpr (std::is_same_v<Element, Float16>) {
    JAX_ATTN_MMA("m16n8k16", "f16");
  } else {
    JAX_ATTN_MMA("m16n8k8", "tf32");
  }
#undef JAX_ATTN_MMA
}

}  // namespace jax_attn::ptx
