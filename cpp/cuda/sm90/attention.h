// The Hopper family: bf16 and f16, at head sizes that are multiples of 8 up to 256.
#pragma once

#include "core/problem.h"
#include "cuda/launch_context.h"

namespace jax_attn::sm90 {

inline constexpr int kComputeCapability = 90;
inline constexpr int kMaxHeadSize = 256;
inline constexpr int kHeadSizeMultiple = 8;  // TMA wants rows to start on 16 bytes

void forward(const Problem& problem, const ForwardBuffers& buffers, cuda::LaunchContext context);
void backward(const Problem& problem, const BackwardBuffers& buffers, cuda::LaunchContext context);

}  // namespace jax_attn::sm90
