#include "cuda/device/sm120/fp8_forward.h"
#include "cuda/host/kernels/register.h"

namespace jax_attn::sm120 {

namespace {

const cuda::Registration kKernels(NarrowElements{}, fp8::HeadSizes{},
                                  []<class Element, class Head>(Element, Head) {
                                    cuda::add<Fp8Forward<Element, Head::kSize>>();
                                  });

}  // namespace

}  // namespace jax_attn::sm120
