// The entry point of every kernel; see kernel.h.
#pragma once

#include <type_traits>

namespace jax_attn {

template <class Kernel>
constexpr int storage_bytes() {
  if constexpr (std::is_same_v<typename Kernel::Storage, void>) {
    return 0;
  } else {
    return sizeof(typename Kernel::Storage);
  }
}

// The host cannot see a kernel's Storage, so its size travels in the symbol's name.
template <class Kernel, int kStorageBytes = storage_bytes<Kernel>()>
__global__ void __launch_bounds__(Kernel::kThreads, Kernel::kMinBlocks)
    entry(const __grid_constant__ typename Kernel::Params params) {
  run_kernel(Kernel{}, params);
}

}  // namespace jax_attn
