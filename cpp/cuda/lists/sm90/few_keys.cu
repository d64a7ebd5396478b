#include "cuda/device/sm90/few_keys/kernel.h"
#include "cuda/lists/list.h"

namespace jax_attn::sm90 {

namespace {

[[maybe_unused]] constexpr cuda::KernelList kKernels(NarrowElements{}, []<class Element>(Element) {
  for_each_type(FewKeysVariants{},
                []<class Own>(Own) { cuda::add<FewKeysBackward<Element, Own::kKeys>>(); });
});

}  // namespace

}  // namespace jax_attn::sm90
