// What the kernels on mma.sync share with the host.
#pragma once

#include "core/element.h"

namespace jax_attn::mma {

// What a block may have on every GPU, and on the A100 and those that have more.
inline constexpr int kSmallSharedBytes = 99 * 1024, kLargeSharedBytes = 163 * 1024;

// float32 goes through the tensor cores as TF32 or, if `kSplit`, as two TF32 terms.
template <class ElementT, bool kSplitT = false>
struct Arithmetic {
  using Element = ElementT;
  static constexpr bool kSplit = kSplitT;
};

using AllArithmetic =
    TypeList<Arithmetic<BFloat16>, Arithmetic<Float16>, Arithmetic<float>, Arithmetic<float, true>>;

// Of a struct of SharedTiles, which are aligned to 128 bytes.
inline constexpr int kStorageAlignment = 128;

}  // namespace jax_attn::mma
