#include "cuda/device/passes/work_tables.h"
#include "cuda/lists/list.h"

namespace jax_attn::passes {

namespace {

[[maybe_unused]] constexpr cuda::KernelList kKernels([] {
  cuda::add<SummariseSegments, SummariseWords, MapSegments, MapMask, OrderTiles, ListTiles>();
});

}  // namespace

}  // namespace jax_attn::passes
