// Warpgroup matrix products: D (64 x N, f32) (+)= A (64 x 32 bytes) * B (32 bytes x N).
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/element.h"
#include "cuda/device/ptx/thread.h"

namespace jax_attn::ptx {

// Orders earlier register writes before the wgmma instructions that follow.
JAX_ATTN_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

JAX_ATTN_DEVICE void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
JAX_ATTN_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Inline assembly has no variadic operands, so the lists of accumulator registers are spelled out,
// eight at a time. EACH_n(X, S) applies X to every group of n registers, with S() between groups.
// clang-format off
#define JAX_ATTN_EACH_8(X, S) X(0, 1, 2, 3, 4, 5, 6, 7)
#define JAX_ATTN_EACH_16(X, S) JAX_ATTN_EACH_8(X, S) S() X(8, 9, 10, 11, 12, 13, 14, 15)
#define JAX_ATTN_EACH_24(X, S) JAX_ATTN_EACH_16(X, S) S() X(16, 17, 18, 19, 20, 21, 22, 23)
#define JAX_ATTN_EACH_32(X, S) JAX_ATTN_EACH_24(X, S) S() X(24, 25, 26, 27, 28, 29, 30, 31)
#define JAX_ATTN_EACH_40(X, S) JAX_ATTN_EACH_32(X, S) S() X(32, 33, 34, 35, 36, 37, 38, 39)
#define JAX_ATTN_EACH_48(X, S) JAX_ATTN_EACH_40(X, S) S() X(40, 41, 42, 43, 44, 45, 46, 47)
#define JAX_ATTN_EACH_56(X, S) JAX_ATTN_EACH_48(X, S) S() X(48, 49, 50, 51, 52, 53, 54, 55)
#define JAX_ATTN_EACH_64(X, S) JAX_ATTN_EACH_56(X, S) S() X(56, 57, 58, 59, 60, 61, 62, 63)
#define JAX_ATTN_EACH_72(X, S) JAX_ATTN_EACH_64(X, S) S() X(64, 65, 66, 67, 68, 69, 70, 71)
#define JAX_ATTN_EACH_80(X, S) JAX_ATTN_EACH_72(X, S) S() X(72, 73, 74, 75, 76, 77, 78, 79)
#define JAX_ATTN_EACH_88(X, S) JAX_ATTN_EACH_80(X, S) S() X(80, 81, 82, 83, 84, 85, 86, 87)
#define JAX_ATTN_EACH_96(X, S) JAX_ATTN_EACH_88(X, S) S() X(88, 89, 90, 91, 92, 93, 94, 95)
#define JAX_ATTN_EACH_104(X, S) \
  JAX_ATTN_EACH_96(X, S) S() X(96, 97, 98, 99, 100, 101, 102, 103)
#define JAX_ATTN_EACH_112(X, S) \
  JAX_ATTN_EACH_104(X, S) S() X(104, 105, 106, 107, 108, 109, 110, 111)
#define JAX_ATTN_EACH_120(X, S) \
  JAX_ATTN_EACH_112(X, S) S() X(112, 113, 114, 115, 116, 117, 118, 119)
#define JAX_ATTN_EACH_128(X, S) \
  JAX_ATTN_EACH_120(X, S) S() X(120, 121, 122, 123, 124, 125, 126, 127)
#define JAX_ATTN_NAMES(a, b, c, e, f, g, h, i) \
  "%" #a ", %" #b ", %" #c ", %" #e ", %" #f ", %" #g ", %" #h ", %" #i
#define JAX_ATTN_BINDINGS(a, b, c, e, f, g, h, i) \
  "+f"(d[a]), "+f"(d[b]), "+f"(d[c]), "+f"(d[e]), "+f"(d[f]), "+f"(d[g]), "+f"(d[h]), "+f"(d[i])
#define JAX_ATTN_TEXT_COMMA() ", "
#define JAX_ATTN_COMMA() ,

#define JAX_ATTN_WGMMA_ASM(N, COUNT, DEPTH, TYPE, ACCUMULATE, OPERANDS, ...)                   \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, " ACCUMULATE ", 0;\n"                           \
               "wgmma.mma_async.sync.aligned.m64n" #N DEPTH ".f32." TYPE "." TYPE " {"         \
               JAX_ATTN_EACH_##COUNT(JAX_ATTN_NAMES, JAX_ATTN_TEXT_COMMA) "}, " OPERANDS "; }" \
               : JAX_ATTN_EACH_##COUNT(JAX_ATTN_BINDINGS, JAX_ATTN_COMMA)                      \
               : __VA_ARGS__)

// FP8 has no transposed operands.
#define JAX_ATTN_WGMMA_TYPED(N, COUNT, ACCUMULATE, OPERANDS, TRANSPOSES, ...)                  \
  if constexpr (std::is_same_v<Element, BFloat16>) {                                           \
    JAX_ATTN_WGMMA_ASM(N, COUNT, "k16", "bf16", ACCUMULATE, OPERANDS TRANSPOSES, __VA_ARGS__); \
  } else if constexpr (std::is_same_v<Element, Float16>) {                                     \
    JAX_ATTN_WGMMA_ASM(N, COUNT, "k16", "f16", ACCUMULATE, OPERANDS TRANSPOSES, __VA_ARGS__);  \
  } else {                                                                                     \
    JAX_ATTN_WGMMA_ASM(N, COUNT, "k32", "e4m3", ACCUMULATE, OPERANDS, __VA_ARGS__);            \
  }

// Defines wgmma for one N, with A in shared memory and with A in registers. I0 to I6 number the
// inputs, which follow the I0 accumulator registers.
#define JAX_ATTN_DEFINE_WGMMA(N, I0, I1, I2, I3, I4, I5, I6)                                   \
  template <class Element, bool kTransposeA, bool kTransposeB>                                 \
  JAX_ATTN_DEVICE void wgmma(float (&d)[I0], uint64_t a, uint64_t b, bool accumulate) {        \
    JAX_ATTN_WGMMA_TYPED(N, I0, "%" #I0, "%" #I1 ", %" #I2 ", p, 1, 1", ", %" #I3 ", %" #I4,   \
                         "r"(int{accumulate}), "l"(a), "l"(b), "n"(int{kTransposeA}),          \
                         "n"(int{kTransposeB}))                                                \
  }                                                                                            \
  template <class Element, bool kTransposeB>                                                   \
  JAX_ATTN_DEVICE void wgmma(float (&d)[I0], const uint32_t (&a)[4], uint64_t b,               \
                             bool accumulate) {                                                \
    JAX_ATTN_WGMMA_TYPED(N, I0, "%" #I0,                                                       \
                         "{%" #I1 ", %" #I2 ", %" #I3 ", %" #I4 "}, %" #I5 ", p, 1, 1",        \
                         ", %" #I6, "r"(int{accumulate}), "r"(a[0]), "r"(a[1]), "r"(a[2]),     \
                         "r"(a[3]), "l"(b), "n"(int{kTransposeB}))                             \
  }

JAX_ATTN_DEFINE_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
JAX_ATTN_DEFINE_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
JAX_ATTN_DEFINE_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
JAX_ATTN_DEFINE_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
JAX_ATTN_DEFINE_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
JAX_ATTN_DEFINE_WGMMA(112, 56, 57, 58, 59, 60, 61, 62)
JAX_ATTN_DEFINE_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
JAX_ATTN_DEFINE_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
JAX_ATTN_DEFINE_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on

}  // namespace jax_attn::ptx
