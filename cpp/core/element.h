// The element types of queries, keys and values.
#pragma once

#include "core/portability.h"
#include "core/type_list.h"

#include <cstdint>
#include <type_traits>

namespace jax_attn {

enum class ElementType { kFloat32, kBFloat16, kFloat16 };

JAX_ATTN_INLINE int bytes_of(ElementType type) { return type == ElementType::kFloat32 ? 4 : 2; }

// Of float32 to bfloat16. Exported programs store these numbers.
enum class Rounding : int32_t { kNearestEven = 0, kNearestAway = 1, kTowardZero = 2 };

// Storage only: each back end converts with the instructions that it has.
struct BFloat16 {
  uint16_t bits;
};

struct Float16 {
  uint16_t bits;
};

// E4M3. Only the quantisers make it; no call takes or gives it.
struct Float8 {
  static constexpr float kLargest = 448.0f;

  uint8_t bits;
};

// Formats in which a block of neighbouring terms shares a scale: E4M3 with a power of two, and E2M1
// with an E4M3.
struct MxFloat8 {};
struct NvFloat4 {};

template <class Element>
inline constexpr int kElementBits = std::is_same_v<Element, NvFloat4> ? 4 : 8 * sizeof(Element);

template <class Element>
inline constexpr int kScaledBlock = std::is_same_v<Element, MxFloat8>   ? 32
                                    : std::is_same_v<Element, NvFloat4> ? 16
                                                                        : 0;

using NarrowElements = TypeList<BFloat16, Float16>;
using AllElements = TypeList<BFloat16, Float16, float>;

// Calls `visit` with a value of the C++ type. For host code.
template <class Visit>
__attribute__((always_inline)) inline auto with_element(ElementType type, Visit visit) {
  if (type == ElementType::kBFloat16) return visit(BFloat16{});
  if (type == ElementType::kFloat16) return visit(Float16{});
  return visit(float{});
}

// The same, for a type that is known not to be float32.
template <class Visit>
auto with_narrow_element(ElementType type, Visit visit) {
  return type == ElementType::kBFloat16 ? visit(BFloat16{}) : visit(Float16{});
}

}  // namespace jax_attn
