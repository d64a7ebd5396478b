// Thread identity, warp collectives, block barriers and register budgets.
#pragma once

#include <cstdint>

#define JAX_ATTN_DEVICE __device__ __forceinline__

namespace jax_attn::ptx {

inline constexpr uint32_t kAllLanes = 0xffffffff;

JAX_ATTN_DEVICE int thread_index() { return threadIdx.x; }
JAX_ATTN_DEVICE int block_index() { return blockIdx.x; }
JAX_ATTN_DEVICE int block_count() { return gridDim.x; }

template <class T>
JAX_ATTN_DEVICE T shuffle_xor(T value, int lane_mask) {
  return __shfl_xor_sync(kAllLanes, value, lane_mask);
}

// Lane 0's value. The compiler then knows it to be uniform, and keeps what follows from it in the
// uniform registers that wgmma descriptors and branches need.
JAX_ATTN_DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

JAX_ATTN_DEVICE bool any_lane(bool predicate) { return __any_sync(kAllLanes, predicate); }

// True in one lane of a converged warp, the same lane each time.
JAX_ATTN_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

JAX_ATTN_DEVICE void sync_warp() { __syncwarp(); }
JAX_ATTN_DEVICE void sync_block() { __syncthreads(); }

JAX_ATTN_DEVICE void named_barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

JAX_ATTN_DEVICE void named_barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

template <int kRegisters>
JAX_ATTN_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
JAX_ATTN_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace jax_attn::ptx
