// What a launcher needs besides the problem.
#pragma once

#include "cuda/runtime.h"
#include "gpu/workspace.h"

namespace jax_attn::cuda {

struct LaunchContext {
  Device device;
  cudaStream_t stream;
  gpu::Workspace workspace;
#ifdef X_TUNE
  float l2_share;
  int x_heads;
  int x_static;
#endif
};

}  // namespace jax_attn::cuda
