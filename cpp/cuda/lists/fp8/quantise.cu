#include "cuda/device/fp8/quantiser_kernel.h"
#include "cuda/device/fp8/statistics_kernels.h"
#include "cuda/lists/list.h"

namespace jax_attn::fp8 {

namespace {

[[maybe_unused]] constexpr cuda::KernelList kKernels(
    NarrowElements{}, HeadSizes{}, []<class Element, class Head>(Element, Head) {
      cuda::add<Summarise<Element, Head::kSize>, FindChannels<Head::kSize>,
                Quantise<Element, Head::kSize>, CorrectMeans<Head::kSize>>();
    });

}  // namespace

}  // namespace jax_attn::fp8
