#include "cuda/device/sm90/few_keys/kernel.h"
#include "cuda/lists/list.h"

namespace jax_attn::sm90 {

namespace {

[[maybe_unused]] constexpr cuda::KernelList kKernels(NarrowElements{}, []<class Element>(Element) {
  cuda::add<FewKeysBackward<Element>>();
});

}  // namespace

}  // namespace jax_attn::sm90
