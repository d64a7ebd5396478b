// The plan for AMD GPUs. As in cuda/host/plan.h, a dry run of the launchers is the plan.
#pragma once

#include "core/buffers.h"
#include "core/plan.h"
#include "core/problem.h"
#include "rocm/context.h"

namespace jax_attn::rocm {

// Both enqueue the call on the context's stream, unless they refuse it.
Plan run(const Problem& problem, const ForwardBuffers& buffers, Rounding rounding, Context context);
Plan run(const Problem& problem, const BackwardBuffers& buffers, Context context);

}  // namespace jax_attn::rocm
