#include "cuda/device/sm100/forward/kernel.h"
#include "cuda/host/kernels/register.h"

namespace jax_attn::sm100 {

namespace {

const cuda::Registration kKernels(
    NarrowElements{}, HeadSizes{}, []<class Element, class Head>(Element, Head) {
      cuda::add<Forward<ForwardTiles<Element, Element, Head::kSize>>>();
    });

}  // namespace

}  // namespace jax_attn::sm100
