// The centres that core/centring.h subtracts from dQ.
#pragma once

#include "core/buffers.h"
#include "core/problem.h"
#include "cuda/runtime.h"

namespace jax_attn::cuda {

// Enqueues the kernel that finds them, if the call has room for them.
void find_key_centres(const Problem& problem, const BackwardBuffers& buffers, cudaStream_t stream);

}  // namespace jax_attn::cuda
