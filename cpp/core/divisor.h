// Division by a number that is known only at run time, but before the launch.
#pragma once

#include <cstdint>

#include "core/portability.h"

namespace jax_attn {

// Divides numbers below 2^31 by a product and a shift, where a GPU would take twenty instructions.
// One that is all zeros gives zero.
struct Divisor {
  int value;
  uint32_t multiplier;
  int shift;

  JAX_ATTN_INLINE static Divisor of(uint32_t divisor) {
    const int shift = divisor == 1 ? 0 : 32 - leading_zeros(divisor - 1);
    return {int(divisor), uint32_t(ceil_div<uint64_t>(uint64_t{1} << (31 + shift), divisor)),
            shift};
  }

  JAX_ATTN_INLINE int divide(uint32_t number) const {
    return uint32_t(uint64_t{2 * number} * multiplier >> 32) >> shift;
  }
};

}  // namespace jax_attn
