// The tensor memory accelerator: asynchronous copies from global to shared memory.
#pragma once

#include <cstdint>

#include "cuda/device/ptx/async_copy.h"
#include "cuda/device/ptx/mbarrier.h"
#include "cuda/device/tensor_map.h"

namespace jax_attn::ptx {

JAX_ATTN_DEVICE void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// One box of a rank-4 tensor, innermost coordinate first. What lies out of bounds loads as zero.
JAX_ATTN_DEVICE void tma_load(uint32_t destination, const TensorMap& map, int x, int y, int z,
                              int w, Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(destination),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(shared_address(&barrier))
      : "memory");
}

// The same under a policy for L2.
JAX_ATTN_DEVICE void tma_load(CachePolicy policy, uint32_t destination, const TensorMap& map, int x,
                              int y, int z, int w, Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(destination),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(shared_address(&barrier)), "l"(policy)
      : "memory");
}

// Brings the same box as far as L2.
JAX_ATTN_DEVICE void tma_prefetch(const TensorMap& map, int x, int y, int z, int w) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
               "r"(x), "r"(y), "r"(z), "r"(w)
               : "memory");
}

JAX_ATTN_DEVICE void bulk_load(uint32_t destination, const void* source, int bytes,
                               Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(destination),
      "l"(source), "r"(bytes), "r"(shared_address(&barrier))
      : "memory");
}

}  // namespace jax_attn::ptx
