// Where a thread stands in its warp, and sums over its quad: the four lanes that share a row.
#pragma once

#include "cuda/device/ptx/math.h"
#include "cuda/device/ptx/thread.h"
#include "cuda/device/warp/sizes.h"

namespace jax_attn::warp {

// By the whole warp at once.
JAX_ATTN_DEVICE int index() { return ptx::uniform(ptx::thread_index() / kThreads); }

JAX_ATTN_DEVICE int lane() { return ptx::thread_index() % kThreads; }
JAX_ATTN_DEVICE int lane_in_quad() { return ptx::thread_index() % kQuadLanes; }
JAX_ATTN_DEVICE int quad() { return lane() / kQuadLanes; }

JAX_ATTN_DEVICE float quad_sum(float value) {
  value += ptx::shuffle_xor(value, 1);
  return value + ptx::shuffle_xor(value, 2);
}

JAX_ATTN_DEVICE float quad_maximum(float value) {
  value = ptx::max(value, ptx::shuffle_xor(value, 1));
  return ptx::max(value, ptx::shuffle_xor(value, 2));
}

// Lane i gets word i of each of the quad's lanes. Each round swaps half of the words.
JAX_ATTN_DEVICE void quad_transpose(uint32_t (&words)[kQuadLanes]) {
#pragma unroll
  for (int bit = 1; bit < kQuadLanes; bit *= 2) {
    const bool is_upper = lane_in_quad() & bit;
#pragma unroll
    for (int i = 0; i < kQuadLanes; ++i) {
      if (i & bit) continue;
      const uint32_t low = words[i], high = words[i + bit];
      const uint32_t received = ptx::shuffle_xor(is_upper ? low : high, bit);
      words[i] = is_upper ? received : low, words[i + bit] = is_upper ? high : received;
    }
  }
}

}  // namespace jax_attn::warp
