// The Hopper family: bf16 and f16, on TMA and wgmma.
#pragma once

#include "core/buffers.h"
#include "core/problem.h"
#include "cuda/launch_context.h"
#include "cuda/passes/row_statistics.h"

namespace jax_attn::sm90 {

inline constexpr int kComputeCapability = 90;
inline constexpr int kMaxReproducibleHeadSize = 128;

// Whether the call suits the forward kernels that load a bias for heads of up to 64 channels.
bool stages_small_heads_bias(const Problem& problem, const cuda::Device& device);

void forward(const Problem& problem, const ForwardBuffers& buffers, cuda::LaunchContext context);
void fp8_forward(const Problem& problem, const ForwardBuffers& buffers,
                 cuda::LaunchContext context);

// Also fills those of `statistics` that are not null. A reproducible call needs both.
void backward(const Problem& problem, const BackwardBuffers& buffers,
              cuda::StatisticsArrays statistics, cuda::LaunchContext context);

}  // namespace jax_attn::sm90
