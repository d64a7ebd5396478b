// Asynchronous products of typed tiles. Each call is one wgmma group, and groups finish in order.
#pragma once

#include "cuda/ptx/wgmma.h"
#include "cuda/sm90/register_tile.h"
#include "cuda/sm90/shared_tile.h"

namespace jax_attn::sm90 {

enum class Into { kOverwrite, kAccumulate };

// result (+)= a * b, over `kDepth` terms, with both sides in shared memory.
template <Into kInto, int kDepth, int kColumns, class Element, bool kTransposeA, int kPanelA,
          bool kTransposeB, int kPanelB>
JAX_ATTN_DEVICE void start_product(Accumulator<kColumns>& result,
                                   SharedOperand<Element, kTransposeA, kPanelA> a,
                                   SharedOperand<Element, kTransposeB, kPanelB> b) {
  if constexpr (kInto == Into::kAccumulate) result.pin();
  ptx::wgmma_fence();
#pragma unroll
  for (int depth = 0; depth < kDepth; depth += kStepDepth) {
    ptx::wgmma<Element, kTransposeA, kTransposeB>(result.values, a.descriptor(depth),
                                                  b.descriptor(depth),
                                                  kInto == Into::kAccumulate || depth > 0);
  }
  ptx::wgmma_commit();
}

// The same with `a` in registers, which must not change until the product has finished.
template <Into kInto, int kDepth, int kColumns, class Element, bool kTransposeB, int kPanelB>
JAX_ATTN_DEVICE void start_product(Accumulator<kColumns>& result, Operand<Element, kDepth>& a,
                                   SharedOperand<Element, kTransposeB, kPanelB> b) {
  if constexpr (kInto == Into::kAccumulate) result.pin();
  a.pin();
  ptx::wgmma_fence();
#pragma unroll
  for (int depth = 0; depth < kDepth; depth += kStepDepth) {
    ptx::wgmma<Element, kTransposeB>(result.values, a.registers[depth / kStepDepth],
                                     b.descriptor(depth), kInto == Into::kAccumulate || depth > 0);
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
