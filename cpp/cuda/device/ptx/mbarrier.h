// Barriers in shared memory that count arrivals and bytes.
#pragma once

#include <cstdint>

#include "cuda/device/ptx/memory.h"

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
//
// The kernels for Blackwell have never run on one. There a wait of about twenty seconds traps, so
// that a fault cannot hang the GPU. The timer's upper half counts in 4.3 seconds.
JAX_ATTN_DEVICE void mbarrier_wait(Mbarrier& barrier, uint32_t parity) {
#if __CUDA_ARCH__ >= 1000
  asm volatile(
      "{ .reg .pred done; .reg .u32 start, waited;\n"
      "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@done bra over; mov.u32 start, %%globaltimer_hi;\n"
      "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@done bra over; mov.u32 waited, %%globaltimer_hi; sub.u32 waited, waited, start;\n"
      "setp.gt.u32 done, waited, 4; @!done bra retry; trap;\n"
      "over: }" ::"r"(shared_address(&barrier)),
      "r"(parity)
      : "memory");
#else
  asm volatile(
      "{ .reg .pred done;\n"
      "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra retry; }" ::"r"(shared_address(&barrier)),
      "r"(parity)
      : "memory");
#endif
}

}  // namespace jax_attn::ptx
