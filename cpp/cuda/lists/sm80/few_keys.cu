#include "cuda/device/sm80/few_keys/backward.h"
#include "cuda/device/sm80/few_keys/forward.h"
#include "cuda/lists/list.h"

namespace jax_attn::sm80::few_keys {

namespace {

[[maybe_unused]] constexpr cuda::KernelList kKernels(NarrowElements{}, []<class Element>(Element) {
  for_each_type(ForwardVariants{}, []<class Own>(Own) { cuda::add<Forward<Element, Own>>(); });
  for_each_type(BackwardVariants{}, []<class Own>(Own) { cuda::add<Backward<Element, Own>>(); });
});

}  // namespace

}  // namespace jax_attn::sm80::few_keys
