#include "cuda/device/passes/work_tables.h"
#include "cuda/host/kernels/register.h"

namespace jax_attn::passes {

namespace {

const cuda::Registration kKernels([] {
  cuda::add<SummariseSegments, SummariseWords, MapSegments, MapMask, OrderTiles, ListTiles>();
});

}  // namespace

}  // namespace jax_attn::passes
