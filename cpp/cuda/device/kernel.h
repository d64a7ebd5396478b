// A kernel's name is a type, which says how it is launched.
//
// That type, with the kernel's tile sizes and parameters, stands in a config.h that is plain C++.
// So launchers and plans need no CUDA compiler. The kernel's code is an overload of
//
//   JAX_ATTN_DEVICE void run_kernel(ItsType, const Params&)
//
// in the same namespace, which entry.h makes a __global__ function.
#pragma once

namespace jax_attn {

// `Storage` is its shared memory, or void, and may be incomplete on the host. The registers are
// limited so that `kMinBlocks` fit a multiprocessor; 0 leaves that to the compiler.
template <class ParamsT, class StorageT, int kThreadsT, int kMinBlocksT = 0,
          int kClusterBlocksT = 1>
struct Kernel {
  using Params = ParamsT;
  using Storage = StorageT;
  static constexpr int kThreads = kThreadsT, kMinBlocks = kMinBlocksT;
  static constexpr int kClusterBlocks = kClusterBlocksT;
  static constexpr bool kStartsEarly = false;  // see ptx::wait_for_previous_kernel
};

// For the lists of variants of a kernel that differ in nothing else.
template <int kSizeT>
struct HeadSize {
  static constexpr int kSize = kSizeT;
};

}  // namespace jax_attn
