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

  JAX_ATTN_DEVICE static float bias_at(const Bias& bias, int64_t offset) {
    const bool is_float = bias.type == ElementType::kFloat32;
    // The upper half of a float is a bfloat16, which is close enough.
    const uint32_t bits =
        static_cast<const uint16_t*>(bias.data)[is_float ? 2 * offset + 1 : offset];
    return bias.type == ElementType::kFloat16 ? widen<Float16>(bits, 0) : widen<BFloat16>(bits, 0);
  }
};

template <class Element>
JAX_ATTN_DEVICE void run_kernel(FindCentres<Element>, const gpu::CentreParams& params) {
  gpu::find_centres<Lanes, Element, Floats>(params, ptx::shared_storage<gpu::CentreStorage>());
}

}  // namespace jax_attn::passes
