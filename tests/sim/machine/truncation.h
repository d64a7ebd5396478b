// Tensor cores cut their float32 sums towards zero, where other units round to nearest.
#pragma once

#include <cstdint>
#include <type_traits>

namespace jax_attn::sim {

// For floats, or vectors of them.
template <class Floats>
Floats add_toward_zero(Floats a, Floats b) {
  using Bits = std::conditional_t<std::is_same_v<Floats, float>, int32_t, decltype(a < b)>;
  const Floats sum = a + b, from_b = sum - a;
  const Floats error = (a - (sum - from_b)) + (b - from_b);  // exactly what the sum lacks
  const Floats outwards = sum > 0.0f ? error : -error;
  const Floats nearer = __builtin_bit_cast(Floats, __builtin_bit_cast(Bits, sum) - 1);
  return outwards < 0.0f ? nearer : sum;
}

}  // namespace jax_attn::sim
