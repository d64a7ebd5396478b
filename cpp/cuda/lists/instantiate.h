// Makes the compiler emit a kernel. The simulator has a file of its own in place of this one.
#pragma once

#include "cuda/device/entry.h"

namespace jax_attn::cuda {

template <class Kernel>
constexpr void instantiate() {
  [[maybe_unused]] constexpr auto address = entry<Kernel>;
}

}  // namespace jax_attn::cuda
