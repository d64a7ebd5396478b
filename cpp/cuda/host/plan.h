// The plan for NVIDIA GPUs: which kernel takes a call and how much workspace, or why none does.
//
// There is no second description of the launchers to keep in step with them. A handler calls `run`
// with the device's stream and XLA's workspace. Lowering calls the same `run` with a DryStream and
// an unlimited workspace, for any device, and gets what the handler will do there.
#pragma once

#include "core/append.h"
#include "core/buffers.h"
#include "core/plan.h"
#include "core/problem.h"
#include "core/swiglu.h"
#include "cuda/host/context.h"

namespace jax_attn::cuda {

Plan run(const Problem& problem, const ForwardBuffers& buffers, Context context);
Plan run(const Problem& problem, const BackwardBuffers& buffers, Context context);
Plan run(const Problem& problem, const TangentBuffers& buffers, Context context);
Plan run(const AppendCall& call, Context context);
Plan run(const SwigluCall& call, BlockScales block_scales, Context context);

}  // namespace jax_attn::cuda
