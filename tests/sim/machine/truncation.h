// Tensor cores cut their float32 sums towards zero, where other units round to nearest.
//
// That is modelled only on request. Most tests take their bar from plain JAX on the same device,
// which truncates on a GPU, but not beside the simulator.
#pragma once

#include <cstdint>
#include <type_traits>

#include "machine/device.h"

namespace jax_attn::sim {

// For floats, or vectors of them.
template <class Floats>
Floats accumulate(Floats a, Floats b) {
  if (!device.settings.truncates_sums) return a + b;
  using Bits = std::conditional_t<std::is_same_v<Floats, float>, int32_t, decltype(a < b)>;
  const Floats sum = a + b, from_b = sum - a;
  const Floats error = (a - (sum - from_b)) + (b - from_b);  // exactly what the sum lacks
  const Floats outwards = sum > 0.0f ? error : -error;
  const Floats nearer = __builtin_bit_cast(Floats, __builtin_bit_cast(Bits, sum) - 1);
  return outwards < 0.0f ? nearer : sum;
}

}  // namespace jax_attn::sim
