// Every query's RowStatistics, as two arrays of the log-sum-exp's shape.
#pragma once

#include <cstdint>

#include "core/buffers.h"
#include "core/problem.h"
#include "cuda/launch_context.h"

namespace jax_attn::cuda {

struct StatisticsArrays {
  float* normaliser = nullptr;
  float* delta = nullptr;

  // The deltas lie in the call's own result, if it has that one.
  static StatisticsArrays take(const Problem& problem, const BackwardBuffers& buffers,
                               gpu::Workspace& workspace) {
    const int64_t rows = int64_t{problem.batch} * problem.query_heads * problem.queries;
    return {workspace.take<float>(rows),
            buffers.delta ? buffers.delta : workspace.take<float>(rows)};
  }

  JAX_ATTN_INLINE void store(int64_t row, RowStatistics statistics) const {
    if (normaliser) normaliser[row] = statistics.normaliser;
    if (delta) delta[row] = statistics.delta;
  }
};

// Enqueues the kernel that fills them.
void gather_statistics(const Problem& problem, const BackwardBuffers& buffers,
                       StatisticsArrays arrays, cudaStream_t stream);

}  // namespace jax_attn::cuda
