// cp.async: copies from global to shared memory that pass no register.
#pragma once

#include <cstdint>

#include "cuda/device/ptx/thread.h"

namespace jax_attn::ptx {

// Writes zeros, and reads nothing, unless `exists`.
template <int kBytes>
JAX_ATTN_DEVICE void copy_async(uint32_t destination, const void* source, bool exists) {
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(destination), "l"(source),
                 "r"(exists ? kBytes : 0)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(destination), "l"(source),
                 "n"(kBytes), "r"(exists ? kBytes : 0)
                 : "memory");
  }
}

using CachePolicy = uint64_t;

// What is read once had better leave L2 first.
JAX_ATTN_DEVICE CachePolicy cache_policy(bool evicts_first) {
  CachePolicy first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return evicts_first ? first : normal;
}

// copy_async<16> under a policy. For Blackwell it is ignored: ptxas 13.0 and 13.2 compile the hint
// into a read of a descriptor register that nothing has written.
JAX_ATTN_DEVICE void copy_chunk_async(CachePolicy policy, uint32_t destination, const void* source,
                                      bool exists) {
#if __CUDA_ARCH__ >= 1000
  copy_async<16>(destination, source, exists);
#else
  asm volatile(
      "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(destination),
      "l"(source), "r"(exists ? 16 : 0), "l"(policy)
      : "memory");
#endif
}

// Closes a group, of the copies that this thread has started since the last.
JAX_ATTN_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kGroups>
JAX_ATTN_DEVICE void wait_for_all_but_latest_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kGroups) : "memory");
}

// For all that this thread has started.
JAX_ATTN_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace jax_attn::ptx
