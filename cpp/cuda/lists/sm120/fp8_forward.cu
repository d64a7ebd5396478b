#include "cuda/device/sm120/fp8_forward.h"
#include "cuda/lists/list.h"

namespace jax_attn::sm120 {

namespace {

[[maybe_unused]] constexpr cuda::KernelList kKernels(
    NarrowElements{}, fp8::HeadSizes{}, []<class Element, class Head>(Element, Head) {
      cuda::add<Fp8Forward<Element, Head::kSize>>();
    });

}  // namespace

}  // namespace jax_attn::sm120
