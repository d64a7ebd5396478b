// What a launcher needs besides the problem.
#pragma once

#include "cuda/runtime.h"
#include "gpu/workspace.h"

namespace jax_attn::cuda {

struct LaunchContext {
  Device device;
  cudaStream_t stream;
  gpu::Workspace workspace;
};

}  // namespace jax_attn::cuda
