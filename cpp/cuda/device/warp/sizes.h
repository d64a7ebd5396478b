// The sizes of a warp and of what it holds, which the host needs too.
#pragma once

#include <type_traits>

#include "core/element.h"

namespace jax_attn::warp {

inline constexpr int kThreads = 32;
inline constexpr int kQuadLanes = 4;  // that share a row

// Of a fragment (fragment.h), and of one thread's share of it.
inline constexpr int kRows = 16, kThreadRows = 2;

template <int kColumnCount, int kRunLength = 2>
struct Accumulator;

// The widest access that a thread can make.
inline constexpr int kChunkBytes = 16;

template <class Element>
inline constexpr int kChunkElements = kChunkBytes / sizeof(Element);

// The longest run of a sum on the tensor cores; see long_sum.h. Its drift stays well below the
// rounding of a 16-bit or TF32 result.
template <class Element>
inline constexpr int kRunTerms = std::is_same_v<Element, BFloat16> ? 1 << 16 : 1 << 13;

}  // namespace jax_attn::warp
