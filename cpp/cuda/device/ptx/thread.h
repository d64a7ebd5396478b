// Thread identity, warp collectives, block barriers and register budgets.
#pragma once

#include <cstdint>

#include "core/portability.h"

namespace jax_attn::ptx {

inline constexpr uint32_t kAllLanes = 0xffffffff;

// Read again at each use. Otherwise the compiler computes all that follows from it, for every rare
// branch, before a main loop, and holds it in registers that the loop needs.
JAX_ATTN_DEVICE uint32_t thread_index() {
  uint32_t index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// For the addresses that every step of a loop needs, which are worth their registers.
JAX_ATTN_DEVICE uint32_t held_thread_index() { return threadIdx.x; }

// Neither compiler can tell that these are zero, or that they are equal.
JAX_ATTN_DEVICE uint32_t opaque_zero() { return blockIdx.z; }
JAX_ATTN_DEVICE uint32_t other_opaque_zero() { return blockIdx.y; }

JAX_ATTN_DEVICE int block_index() { return blockIdx.x; }
JAX_ATTN_DEVICE int block_count() { return gridDim.x; }

// The multiprocessor's clock, which wraps around.
JAX_ATTN_DEVICE uint32_t cycle() {
  uint32_t count;
  asm volatile("mov.u32 %0, %%clock;" : "=r"(count)::"memory");
  return count;
}

template <class T>
JAX_ATTN_DEVICE T shuffle_xor(T value, int lane_mask) {
  return __shfl_xor_sync(kAllLanes, value, lane_mask);
}

template <class T>
JAX_ATTN_DEVICE T shuffle(T value, int source_lane) {
  return __shfl_sync(kAllLanes, value, source_lane);
}

// Lane 0's value. The compiler then knows it to be uniform, and keeps what follows from it in the
// uniform registers that wgmma descriptors and branches need.
JAX_ATTN_DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

JAX_ATTN_DEVICE bool any_lane(bool predicate) { return __any_sync(kAllLanes, predicate); }
JAX_ATTN_DEVICE uint32_t ballot(bool predicate) { return __ballot_sync(kAllLanes, predicate); }

// True in one lane of a converged warp, the same lane each time.
JAX_ATTN_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

// No instruction. The compiler cannot see that wgmma goes on using its registers after it is
// issued, so this keeps uses of `value` from moving across the fence or the wait beside it.
JAX_ATTN_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
JAX_ATTN_DEVICE void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

// Likewise, this keeps an address from being computed anew for each load near it.
template <class T>
JAX_ATTN_DEVICE void pin(T*& address) {
  asm("" : "+l"(address));
}

JAX_ATTN_DEVICE void sync_warp() { __syncwarp(); }
JAX_ATTN_DEVICE void sync_block() { __syncthreads(); }

// Since Hopper, a kernel may be launched to start before the one in front of it has ended. It must
// then wait before it reads what that one writes.
JAX_ATTN_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

JAX_ATTN_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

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
