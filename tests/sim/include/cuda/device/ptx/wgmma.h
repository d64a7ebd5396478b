// The model of cpp/cuda/device/ptx/wgmma.h; see machine/wgmma.cc.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/element.h"
#include "cuda/device/ptx/thread.h"

namespace jax_attn::sim {

enum class Format { kBFloat16, kFloat16, kFloat8 };

template <class Element>
inline constexpr Format kFormatOf = std::is_same_v<Element, BFloat16>  ? Format::kBFloat16
                                    : std::is_same_v<Element, Float16> ? Format::kFloat16
                                                                       : Format::kFloat8;

// What must be the same in every thread of the warpgroup.
struct WgmmaInstruction {
  Format format;
  int columns;
  uint64_t a;  // unused when A is in registers
  uint64_t b;
  bool transpose_a;
  bool transpose_b;
  bool accumulate;

  bool operator==(const WgmmaInstruction&) const = default;
};

void wgmma(const WgmmaInstruction& instruction, float* d, const uint32_t* a_registers);
void wgmma_wait(int pending);

}  // namespace jax_attn::sim

namespace jax_attn::ptx {

void wgmma_fence();
void wgmma_commit();

template <int kPending>
void wgmma_wait() {
  sim::wgmma_wait(kPending);
}

template <class Element, bool kTransposeA, bool kTransposeB, int kRegisters>
void wgmma(float (&d)[kRegisters], uint64_t a, uint64_t b, bool accumulate) {
  sim::wgmma({sim::kFormatOf<Element>, 2 * kRegisters, a, b, kTransposeA, kTransposeB, accumulate},
             d, nullptr);
}

template <class Element, bool kTransposeB, int kRegisters>
void wgmma(float (&d)[kRegisters], const uint32_t (&a)[4], uint64_t b, bool accumulate) {
  sim::wgmma({sim::kFormatOf<Element>, 2 * kRegisters, 0, b, false, kTransposeB, accumulate}, d, a);
}

}  // namespace jax_attn::ptx
