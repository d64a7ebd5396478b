// A warp's matrix product: D (16 x 8, f32) += A (16 x 32 bytes) * B (32 bytes x 8).
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/element.h"
#include "cuda/device/ptx/thread.h"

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
  } else if constexpr (std::is_same_v<Element, Float8>) {
#if defined(__CUDA_ARCH_FEAT_SM120_ALL)
    // GeForce cards run the block-scaled form at twice the rate. Its scales are all 2^0 here.
    constexpr uint32_t kUnitScales = 0x7f7f7f7f;
    asm("mma.sync.aligned.m16n8k32.row.col.kind::mxf8f6f4.block_scale.scale_vec::1X"
        ".f32.e4m3.e4m3.f32.ue8m0 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3},"
        " %10, {0, 0}, %10, {0, 0};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1), "r"(kUnitScales));
#else
    JAX_ATTN_MMA("m16n8k32", "e4m3");
#endif
  } else {
    JAX_ATTN_MMA("m16n8k8", "tf32");
  }
#undef JAX_ATTN_MMA
}

}  // namespace jax_attn::ptx
