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

// Calls `visit` with a value of the C++ type. For host code.
template <class Visit>
__attribute__((always_inline)) inline auto with_element(ElementType type, Visit visit) {
  if (type == ElementType::kBFloat16) return visit(BFloat16{});
  if (type == ElementType::kFloat16) return visit(Float16{});
  return visit(float{});
}

}  // namespace jax_attn
