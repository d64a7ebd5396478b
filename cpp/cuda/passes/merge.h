// Merges the partial results of rows whose keys were split between blocks.
#pragma once

#include "cuda/runtime.h"
#include "gpu/merge.h"

namespace jax_attn::cuda {

// Its blocks may start while the kernel before it still runs, and then wait for that.
template <class Rows>
void merge_parts(const gpu::MergeParams<Rows>& params, cudaStream_t stream);

}  // namespace jax_attn::cuda
