#include "cuda/device/passes/key_centres.h"
#include "cuda/device/passes/row_statistics.h"
#include "cuda/lists/list.h"

namespace jax_attn::passes {

namespace {

[[maybe_unused]] constexpr cuda::KernelList kKernels(AllElements{}, []<class Element>(Element) {
  cuda::add<FindCentres<Element>, GatherStatistics<Element>>();
});

}  // namespace

}  // namespace jax_attn::passes
