// Barriers in shared memory that count arrivals and bytes.
#pragma once

#include <cstdint>

#include "cuda/ptx/memory.h"

namespace jax_attn::ptx {

struct alignas(8) Mbarrier {
  uint64_t opaque;
};

JAX_ATTN_DEVICE void mbarrier_init(Mbarrier& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&barrier)),
               "r"(arrivals)
               : "memory");
}

JAX_ATTN_DEVICE void mbarrier_arrive(Mbarrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&barrier))
               : "memory");
}

// Arrives, and holds the phase open until `bytes` more bytes have landed.
JAX_ATTN_DEVICE void mbarrier_arrive_expecting(Mbarrier& barrier, int bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)),
      "r"(bytes)
      : "memory");
}

// Returns once the phase of this parity is complete. Parity 1 of a new barrier counts as complete.
JAX_ATTN_DEVICE void mbarrier_wait(Mbarrier& barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra retry; }" ::"r"(shared_address(&barrier)),
      "r"(parity)
      : "memory");
}

}  // namespace jax_attn::ptx
