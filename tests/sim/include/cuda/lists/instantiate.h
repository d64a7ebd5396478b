// In place of cpp/cuda/lists/instantiate.h: registers a kernel as the simulator loads.
#pragma once

#include "cuda/device/entry.h"
#include "machine/kernels.h"

namespace jax_attn::cuda {

template <class Kernel>
inline const bool is_registered =
    (add_kernel(typeid(Kernel), &function_object<typename Kernel::Params, entry<Kernel>>,
                storage_bytes<Kernel>()),
     true);

template <class Kernel>
constexpr void instantiate() {
  [[maybe_unused]] constexpr auto address = &is_registered<Kernel>;
}

}  // namespace jax_attn::cuda
