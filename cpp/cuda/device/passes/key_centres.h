// gpu/key_centres.h, with CUDA's conversions.
#pragma once

#include "cuda/device/passes/config.h"
#include "cuda/device/passes/lanes.h"
#include "cuda/device/warp/chunks.h"

namespace jax_attn::passes {

struct Floats {
  template <class Element>
  JAX_ATTN_DEVICE static float widen(uint32_t word, int index) {
    return warp::unpack<Element>(&word, index);
  }

  template <class Element>
  JAX_ATTN_DEVICE static uint32_t pack(const float* values) {
    if constexpr (sizeof(Element) == sizeof(float)) {
      return ptx::bits_of(values[0]);
    } else {
      return ptx::pack<Element>(values[0], values[1]);
    }
  }
};

template <class Element>
JAX_ATTN_DEVICE void run_kernel(FindCentres<Element>, const gpu::CentreParams& params) {
  ptx::let_next_kernel_start();  // see beside_centres.h
  gpu::find_centres<Lanes, Element, Floats>(params, ptx::shared_storage<gpu::CentreStorage>());
}

}  // namespace jax_attn::passes
