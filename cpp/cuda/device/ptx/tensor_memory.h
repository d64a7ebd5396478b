// Blackwell's tensor memory: 128 lanes of 512 words. An address has the lane in its upper half.
//
// Where an instruction has `kBlocks`, 2 means that it acts in both blocks of a pair.
#pragma once

#include <cstdint>

#include "cuda/device/ptx/memory.h"

namespace jax_attn::ptx {

// By one whole warp of each block. The address is written to `result`, in shared memory.
template <int kBlocks>
JAX_ATTN_DEVICE void allocate_tensor_memory(uint32_t& result, int columns) {
  asm volatile(
      "tcgen05.alloc.cta_group::%2.sync.aligned.shared::cta.b32 [%0], %1;\n"
      "tcgen05.relinquish_alloc_permit.cta_group::%2.sync.aligned;" ::"r"(shared_address(&result)),
      "r"(columns), "n"(kBlocks)
      : "memory");
}

template <int kBlocks>
JAX_ATTN_DEVICE void free_tensor_memory(uint32_t address, int columns) {
  asm volatile("tcgen05.dealloc.cta_group::%2.sync.aligned.b32 %0, %1;" ::"r"(address),
               "r"(columns), "n"(kBlocks)
               : "memory");
}

// A barrier orders accesses to tensor memory only with one of these on each side.
JAX_ATTN_DEVICE void fence_before_sync() {
  asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory");
}
JAX_ATTN_DEVICE void fence_after_sync() {
  asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory");
}

#define JAX_ATTN_4(C, a, i) C(a[i]), C(a[i + 1]), C(a[i + 2]), C(a[i + 3])
#define JAX_ATTN_8(C, a, i) JAX_ATTN_4(C, a, i), JAX_ATTN_4(C, a, i + 4)
#define JAX_ATTN_16(C, a, i) JAX_ATTN_8(C, a, i), JAX_ATTN_8(C, a, i + 8)
#define JAX_ATTN_32(C, a) JAX_ATTN_16(C, a, 0), JAX_ATTN_16(C, a, 16)
#define JAX_ATTN_FIRST_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define JAX_ATTN_FIRST_16 JAX_ATTN_FIRST_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define JAX_ATTN_FIRST_32 \
  JAX_ATTN_FIRST_16       \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"

// A warp reaches the 32 lanes from 32 * (its index % 4), and each thread gets a run of its lane.
JAX_ATTN_DEVICE void start_tensor_load(float (&values)[32], uint32_t address) {
  asm volatile("tcgen05.ld.sync.aligned.32x32b.x32.b32 {" JAX_ATTN_FIRST_32 "}, [%32];"
               : JAX_ATTN_32("=f", values)
               : "r"(address)
               : "memory");
}

// sm_103a has this, and twice the rate of exponentials.
JAX_ATTN_DEVICE constexpr bool is_sm103() {
#if __CUDA_ARCH__ == 1030
  return true;
#else
  return false;
#endif
}

JAX_ATTN_DEVICE void start_tensor_load_with_maximum(float (&values)[32], float& maximum,
                                                    uint32_t address) {
  if constexpr (is_sm103()) {
    asm volatile("tcgen05.ld.red.sync.aligned.32x32b.x32.max.f32 {" JAX_ATTN_FIRST_32
                 "}, %32, [%33];"
                 : JAX_ATTN_32("=f", values), "=f"(maximum)
                 : "r"(address)
                 : "memory");
  }
}

template <int kWords>
JAX_ATTN_DEVICE void start_tensor_store(uint32_t address, const uint32_t (&words)[kWords]) {
  static_assert(kWords == 8 || kWords == 16 || kWords == 32, "the widths that the kernels use");
  if constexpr (kWords == 8) {
    asm volatile("tcgen05.st.sync.aligned.32x32b.x8.b32 [%8], {" JAX_ATTN_FIRST_8
                 "};" ::JAX_ATTN_8("r", words, 0),
                 "r"(address)
                 : "memory");
  } else if constexpr (kWords == 16) {
    asm volatile("tcgen05.st.sync.aligned.32x32b.x16.b32 [%16], {" JAX_ATTN_FIRST_16
                 "};" ::JAX_ATTN_16("r", words, 0),
                 "r"(address)
                 : "memory");
  } else {
    asm volatile("tcgen05.st.sync.aligned.32x32b.x32.b32 [%32], {" JAX_ATTN_FIRST_32
                 "};" ::JAX_ATTN_32("r", words),
                 "r"(address)
                 : "memory");
  }
}

#undef JAX_ATTN_4
#undef JAX_ATTN_8
#undef JAX_ATTN_16
#undef JAX_ATTN_32
#undef JAX_ATTN_FIRST_8
#undef JAX_ATTN_FIRST_16
#undef JAX_ATTN_FIRST_32

JAX_ATTN_DEVICE void finish_tensor_loads() {
  asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory");
}
JAX_ATTN_DEVICE void finish_tensor_stores() {
  asm volatile("tcgen05.wait::st.sync.aligned;" ::: "memory");
}

}  // namespace jax_attn::ptx
