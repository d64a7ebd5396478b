// Floats that are kept in the thread's local memory on purpose, for a path that is rarely taken.
// Left to spill by itself, ptxas would slow the common paths too.
#pragma once

#include "cuda/device/ptx/thread.h"

namespace jax_attn::warp {

// It must be a variable of its own: an object that had it for a member would leave the registers as
// a whole.
template <int kSize>
class LocalArray {
 public:
  JAX_ATTN_DEVICE float& operator[](int index) { return values_[ptx::opaque_zero() + index]; }

  // Really loads, even what has only just been stored.
  JAX_ATTN_DEVICE float operator[](int index) const {
    return values_[ptx::other_opaque_zero() + index];
  }

 private:
  float values_[kSize];
};

}  // namespace jax_attn::warp
