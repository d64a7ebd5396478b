#include "cuda/device/sm90/fp8/kernel.h"
#include "cuda/lists/list.h"

namespace jax_attn::sm90 {

namespace {

[[maybe_unused]] constexpr cuda::KernelList kKernels(
    NarrowElements{}, fp8::HeadSizes{}, []<class Element, class Head>(Element, Head) {
      for_each_type(Fp8Features{}, []<class Features>(Features) {
        cuda::add<Fp8Forward<Element, Head::kSize, Features>>();
      });
    });

}  // namespace

}  // namespace jax_attn::sm90
