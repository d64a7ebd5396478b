// The entry point of every kernel; see kernel.h.
#pragma once

namespace jax_attn {

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, Kernel::kMinBlocks)
    entry(const __grid_constant__ typename Kernel::Params params) {
  run_kernel(Kernel{}, params);
}

}  // namespace jax_attn
