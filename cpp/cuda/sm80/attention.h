// The portable family, for every GPU since Ampere: mma.sync, cp.async and ldmatrix.
#pragma once

#include "core/buffers.h"
#include "core/problem.h"
#include "cuda/launch_context.h"
#include "cuda/passes/row_statistics.h"

namespace jax_attn::sm80 {

inline constexpr int kComputeCapability = 80;

// Whether a kernel for just this call's bias loads it through shared memory.
bool stages_bias(const Problem& problem);

void forward(const Problem& problem, const ForwardBuffers& buffers, cuda::LaunchContext context);

// All three gradients, if there is such a kernel for the call and room for its sums of dQ.
bool try_backward_at_once(const Problem& problem, const BackwardBuffers& buffers,
                          cuda::StatisticsArrays statistics, cuda::LaunchContext context);

// dK and dV with the keys held, and dQ with the queries held.
template <Side kHeld>
void backward(const Problem& problem, const BackwardBuffers& buffers,
              cuda::StatisticsArrays statistics, cuda::LaunchContext context);

// Every family's.
void bias_gradient(const Problem& problem, const BackwardBuffers& buffers,
                   cuda::StatisticsArrays statistics, cudaStream_t stream);

}  // namespace jax_attn::sm80
