#include "cuda/device/passes/merge.h"
#include "cuda/host/kernels/register.h"

namespace jax_attn::passes {

namespace {

const cuda::Registration kKernels(AllElements{}, []<class Element>(Element) {
  cuda::add<Merge<Element, SplitJobs>, Merge<Element, gpu::TailRows>>();
});

}  // namespace

}  // namespace jax_attn::passes
