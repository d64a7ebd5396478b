// The decoding kernel, for every GPU since Ampere. At the speed of memory, mma.sync is enough.
#pragma once

#include "core/buffers.h"
#include "core/problem.h"
#include "cuda/launch_context.h"

namespace jax_attn::decoding {

// Unless the call does not suit this kernel, or its workspace was sized without it in mind.
bool try_forward(const Problem& problem, const ForwardBuffers& buffers,
                 cuda::LaunchContext context);

}  // namespace jax_attn::decoding
