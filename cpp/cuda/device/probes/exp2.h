// The kernel of config.h.
#pragma once

#include "cuda/device/probes/config.h"
#include "cuda/device/warp/exp2.h"

#include <type_traits>

namespace jax_attn::probes {

// A form holds two numbers. Its negation is folded into an operand, or costs another unit a slot.
struct ByInstruction {
  float2 pair;
  JAX_ATTN_DEVICE void set(float2 x) { pair = x; }
  JAX_ATTN_DEVICE float2 get() const { return pair; }
  JAX_ATTN_DEVICE void step() { pair = {ptx::exp2(-pair.x), ptx::exp2(-pair.y)}; }
};

struct ByPolynomial : ByInstruction {
  JAX_ATTN_DEVICE void step() { pair = warp::polynomial_exp2({-pair.x, -pair.y}); }
};

inline constexpr uint16_t kSign = 0x8000;

struct InBFloat16 {
  uint16_t low, high;
  JAX_ATTN_DEVICE void set(float2 x) {
    const uint32_t bits = ptx::pack<BFloat16>(x.x, x.y);
    low = bits, high = bits >> 16;
  }
  JAX_ATTN_DEVICE float2 get() const {
    return {ptx::widen<BFloat16>(low), ptx::widen<BFloat16>(high)};
  }
  JAX_ATTN_DEVICE void step() {
    low = ptx::exp2_bfloat16(low ^ kSign), high = ptx::exp2_bfloat16(high ^ kSign);
  }
};

struct InBFloat16Pair {
  uint32_t bits;
  JAX_ATTN_DEVICE void set(float2 x) { bits = ptx::pack<BFloat16>(x.x, x.y); }
  JAX_ATTN_DEVICE float2 get() const {
    return {ptx::widen<BFloat16>(bits, 0), ptx::widen<BFloat16>(bits, 1)};
  }
  JAX_ATTN_DEVICE void step() { bits = ptx::exp2_bfloat16_pair(bits ^ kSign * 0x10001u); }
};

using Pairs = float2[Exp2Probe::kPairsEach];

// The moment at which all threads have these. The compiler may not move their arithmetic across it.
JAX_ATTN_DEVICE uint32_t cycle_of(Pairs& pairs) {
  for (float2& pair : pairs) ptx::pin(pair.x), ptx::pin(pair.y);
  ptx::sync_block();
  const uint32_t cycle = ptx::cycle();
  for (float2& pair : pairs) ptx::pin(pair.x), ptx::pin(pair.y);
  return cycle;
}

template <class Form>
JAX_ATTN_DEVICE void take_steps(Pairs& pairs, int steps) {
  Form held[Exp2Probe::kPairsEach];
  for (int i = 0; i < Exp2Probe::kPairsEach; ++i) held[i].set(pairs[i]);
#pragma unroll 4
  for (int step = 0; step < steps; ++step) {
    for (Form& form : held) form.step();
  }
  for (int i = 0; i < Exp2Probe::kPairsEach; ++i) pairs[i] = held[i].get();
}

template <Exp2Form kForm>
using FormOf =
    std::conditional_t<kForm == Exp2Form::kFloat32, ByInstruction,
                       std::conditional_t<kForm == Exp2Form::kBFloat16, InBFloat16,
                                          std::conditional_t<kForm == Exp2Form::kBFloat16Pair,
                                                             InBFloat16Pair, ByPolynomial>>>;

template <Exp2Form kForm>
JAX_ATTN_DEVICE void run_kernel(Exp2<kForm>, const Exp2Probe& probe) {
  const int own = ptx::thread_index() * Exp2Probe::kPairsEach;
  Pairs pairs;
  for (int i = 0; i < Exp2Probe::kPairsEach; ++i)
    pairs[i] = reinterpret_cast<const float2*>(probe.first)[own + i];

  const uint32_t start = cycle_of(pairs);
  take_steps<FormOf<kForm>>(pairs, probe.steps);
  const uint32_t end = cycle_of(pairs);

  if (ptx::thread_index() == 0) probe.cycles[ptx::block_index()] = end - start;
  if (ptx::block_index() != 0) return;
  for (int i = 0; i < Exp2Probe::kPairsEach; ++i)
    reinterpret_cast<float2*>(probe.last)[own + i] = pairs[i];
}

}  // namespace jax_attn::probes
