// Blackwell's matrix instructions. One thread issues them, and they run in that order.
//
// With `kBlocks` 2, the first block of a pair issues for both. Each has half of the rows of A and
// of the result, and gives half of B.
#pragma once

#include <cstdint>

#include "core/element.h"
#include "cuda/device/ptx/mbarrier.h"

namespace jax_attn::ptx {

#define JAX_ATTN_MMA(KIND, OPERANDS)              \
  "{ .reg .pred adds; setp.ne.b32 adds, %4, 0;\n" \
  "tcgen05.mma.cta_group::%5.kind::" KIND " [%0], " OPERANDS ", adds; }"

// A and B are descriptors of shared memory.
template <class Element, int kBlocks>
JAX_ATTN_DEVICE void start_mma(uint32_t result, uint64_t a, uint64_t b, uint32_t instruction,
                               bool accumulates) {
  if constexpr (sizeof(Element) == 2) {
    asm volatile(JAX_ATTN_MMA("f16", "%1, %2, %3")::"r"(result), "l"(a), "l"(b), "r"(instruction),
                 "r"(int{accumulates}), "n"(kBlocks)
                 : "memory");
  } else {
    asm volatile(JAX_ATTN_MMA("f8f6f4", "%1, %2, %3")::"r"(result), "l"(a), "l"(b),
                 "r"(instruction), "r"(int{accumulates}), "n"(kBlocks)
                 : "memory");
  }
}

// A is in tensor memory.
template <class Element, int kBlocks>
JAX_ATTN_DEVICE void start_mma(uint32_t result, uint32_t a, uint64_t b, uint32_t instruction,
                               bool accumulates) {
  if constexpr (sizeof(Element) == 2) {
    asm volatile(JAX_ATTN_MMA("f16", "[%1], %2, %3")::"r"(result), "r"(a), "l"(b), "r"(instruction),
                 "r"(int{accumulates}), "n"(kBlocks)
                 : "memory");
  } else {
    asm volatile(JAX_ATTN_MMA("f8f6f4", "[%1], %2, %3")::"r"(result), "r"(a), "l"(b),
                 "r"(instruction), "r"(int{accumulates}), "n"(kBlocks)
                 : "memory");
  }
}

// Each block of terms has a scale, in tensor memory.
template <class Element, int kBlocks>
JAX_ATTN_DEVICE void start_scaled_mma(uint32_t result, uint64_t a, uint64_t b, uint32_t instruction,
                                      bool accumulates, uint32_t a_scales, uint32_t b_scales) {
  if constexpr (std::is_same_v<Element, MxFloat8>) {
    asm volatile(
        JAX_ATTN_MMA("mxf8f6f4.block_scale.block32", "%1, %2, %3, [%6], [%7]")::"r"(result), "l"(a),
        "l"(b), "r"(instruction), "r"(int{accumulates}), "n"(kBlocks), "r"(a_scales), "r"(b_scales)
        : "memory");
  } else {
    asm volatile(
        JAX_ATTN_MMA("mxf4nvf4.block_scale.block16", "%1, %2, %3, [%6], [%7]")::"r"(result), "l"(a),
        "l"(b), "r"(instruction), "r"(int{accumulates}), "n"(kBlocks), "r"(a_scales), "r"(b_scales)
        : "memory");
  }
}

#undef JAX_ATTN_MMA

// 32 rows of 16 bytes from shared memory, into four columns of each quarter of the lanes.
template <int kBlocks>
JAX_ATTN_DEVICE void start_scale_copy(uint32_t target, uint64_t source) {
  asm volatile("tcgen05.cp.cta_group::%2.32x128b.warpx4 [%0], %1;" ::"r"(target), "l"(source),
               "n"(kBlocks)
               : "memory");
}

// The barrier gets an arrival, in each of the blocks, once all that this thread has started is
// done.
template <int kBlocks>
JAX_ATTN_DEVICE void commit_mmas(Mbarrier& barrier) {
  if constexpr (kBlocks == 1) {
    asm volatile(
        "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(
            shared_address(&barrier))
        : "memory");
  } else {
    asm volatile(
        "tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 "
        "[%0], %1;" ::"r"(shared_address(&barrier)),
        "h"(uint16_t{0b11})
        : "memory");
  }
}

}  // namespace jax_attn::ptx
