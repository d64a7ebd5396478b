#include "cuda/device/passes/merge.h"
#include "cuda/lists/list.h"

namespace jax_attn::passes {

namespace {

[[maybe_unused]] constexpr cuda::KernelList kKernels(AllElements{}, []<class Element>(Element) {
  cuda::add<Merge<Element, SplitJobs>, Merge<Element, gpu::TailRows>>();
});

}  // namespace

}  // namespace jax_attn::passes
