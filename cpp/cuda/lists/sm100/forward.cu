#include "cuda/device/sm100/forward/kernel.h"
#include "cuda/lists/list.h"

namespace jax_attn::sm100 {

namespace {

[[maybe_unused]] constexpr cuda::KernelList kKernels(
    NarrowElements{}, HeadSizes{}, []<class Element, class Head>(Element, Head) {
      cuda::add<Forward<ForwardTiles<Element, Element, Head::kSize>>>();
    });

}  // namespace

}  // namespace jax_attn::sm100
