// The element types of queries, keys and values.
#pragma once

#include <cstdint>

namespace jax_attn {

enum class ElementType { kFloat32, kBFloat16, kFloat16 };

// Storage only: each back end converts with the instructions that it has.
struct BFloat16 {
  uint16_t bits;
};

struct Float16 {
  uint16_t bits;
};

}  // namespace jax_attn
