// Exponentials on the multiply-add units, for when the special function unit has too many.
#pragma once

#include "cuda/device/ptx/packed_math.h"

namespace jax_attn::warp {

// For arguments up to 127. It is exactly 1 at 0, exactly 0 from -127 down, and keeps a NaN.
//
// A cubic would do for the weights, which are rounded to 16 bits. But they are summed first, and
// the log-sum-exp is to have the accuracy of float32, which takes the fifth degree.
JAX_ATTN_DEVICE float2 polynomial_exp2(float2 x) {
  // Added to this, a number is rounded to an integer, and leaves its biased exponent in the low
  // bits.
  constexpr float kLowest = -127.0f, kRounder = 0x1.8p23f - kLowest;
  constexpr float kCoefficients[] = {1.326472964e-03f, 9.671512991e-03f, 5.550733581e-02f,
                                     2.402224243e-01f, 6.931470037e-01f, 1.0f};
  const auto both = [](float value) { return float2{value, value}; };
  const auto power = [](float rounded) { return ptx::float_from(ptx::bits_of(rounded) << 23); };

  x = {ptx::max_or_nan(x.x, kLowest), ptx::max_or_nan(x.y, kLowest)};
  const float2 rounded = ptx::add(x, both(kRounder));
  const float2 fraction = ptx::add(x, ptx::fma(rounded, both(-1.0f), both(kRounder)));
  float2 sum = both(kCoefficients[0]);
#pragma unroll
  for (int i = 1; i < 6; ++i) sum = ptx::fma(sum, fraction, both(kCoefficients[i]));
  return ptx::multiply(sum, float2{power(rounded.x), power(rounded.y)});
}

}  // namespace jax_attn::warp
