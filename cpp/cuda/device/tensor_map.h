// The driver's CUtensorMap, without the driver's header.
#pragma once

#include <cstdint>

namespace jax_attn {

// Describes an array in global memory to TMA. cuda/host/context.h makes these.
struct alignas(128) TensorMap {
  uint64_t opaque[16];
};

}  // namespace jax_attn
