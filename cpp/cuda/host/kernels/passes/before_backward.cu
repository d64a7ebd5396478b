#include "cuda/device/passes/key_centres.h"
#include "cuda/device/passes/row_statistics.h"
#include "cuda/host/kernels/register.h"

namespace jax_attn::passes {

namespace {

const cuda::Registration kKernels(AllElements{}, []<class Element>(Element) {
  cuda::add<FindCentres<Element>, GatherStatistics<Element>>();
});

}  // namespace

}  // namespace jax_attn::passes
