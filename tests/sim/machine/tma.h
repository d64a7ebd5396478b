// Makes tensor maps for tma.cc.
#pragma once

#include <cstdint>

#include "cuda/device/tensor_map.h"

namespace jax_attn::sim {

// False for what the driver's documentation rejects, and for what is not modelled.
bool encode_tensor_map(TensorMap& opaque, uint32_t rank, const void* data, const uint64_t* sizes,
                       const uint64_t* strides, const uint32_t* box,
                       const uint32_t* element_strides, bool is_swizzled);

}  // namespace jax_attn::sim
