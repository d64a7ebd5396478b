// Asynchronous products of typed tiles. Each call is one wgmma group, and groups finish in order.
#pragma once

#include <type_traits>

#include "cuda/device/ptx/wgmma.h"
#include "cuda/device/sm90/register_tile.h"
#include "cuda/device/tma/shared_tile.h"

namespace jax_attn::sm90 {

enum class Into { kOverwrite, kAccumulate };

// result (+)= a * b, over `kDepth` terms, with both sides in shared memory, like SharedOperand.
template <Into kInto, int kDepth, int kColumns, class A, class B>
JAX_ATTN_DEVICE void start_product(Accumulator<kColumns>& result, A a, B b) {
  using Element = typename B::Element;
  static_assert(std::is_same_v<typename A::Element, Element>, "both sides have the same type");
  if constexpr (kInto == Into::kAccumulate) result.pin();
  ptx::wgmma_fence();
#pragma unroll
  for (int depth = 0; depth < kDepth; depth += Operand<Element, kDepth>::kStepDepth) {
    ptx::wgmma<Element, A::kTransposed, B::kTransposed>(result.values, a.descriptor(depth),
                                                        b.descriptor(depth),
                                                        kInto == Into::kAccumulate || depth > 0);
  }
  ptx::wgmma_commit();
}

// The same with `a` in registers, which must not change until the product has finished. One that
// usually accumulates may be told at run time to overwrite, which costs nothing.
template <Into kInto, int kDepth, int kColumns, class Element, class B>
JAX_ATTN_DEVICE void start_product(Accumulator<kColumns>& result, Operand<Element, kDepth>& a, B b,
                                   bool overwrites = kInto == Into::kOverwrite) {
  using A = Operand<Element, kDepth>;
  static_assert(std::is_same_v<typename B::Element, Element>, "both sides have the same type");
  if constexpr (kInto == Into::kAccumulate) result.pin();
  a.pin();
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < A::kSteps; ++step) {
    ptx::wgmma<Element, B::kTransposed>(result.values, a.registers[step],
                                        b.descriptor(step * A::kStepDepth),
                                        !overwrites || step > 0);
  }
  ptx::wgmma_commit();
}

// Waits for all but the last `kStillRunning` products, after which `results` may be used.
template <int kStillRunning, class... Accumulators>
JAX_ATTN_DEVICE void finish_products(Accumulators&... results) {
  ptx::wgmma_wait<kStillRunning>();
  (results.pin(), ...);
}

}  // namespace jax_attn::sm90
