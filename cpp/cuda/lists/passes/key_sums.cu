#include "cuda/device/passes/key_sums.h"
#include "cuda/lists/list.h"

namespace jax_attn::passes {

namespace {

[[maybe_unused]] constexpr cuda::KernelList kKernels(NarrowElements{}, []<class Element>(Element) {
  cuda::add<RoundKeySums<Element>>();
});

}  // namespace

}  // namespace jax_attn::passes
