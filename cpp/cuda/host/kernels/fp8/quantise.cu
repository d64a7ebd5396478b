#include "cuda/device/fp8/quantiser_kernel.h"
#include "cuda/device/fp8/statistics_kernels.h"
#include "cuda/host/kernels/register.h"

namespace jax_attn::fp8 {

namespace {

const cuda::Registration kKernels(
    NarrowElements{}, HeadSizes{}, []<class Element, class Head>(Element, Head) {
      cuda::add<Summarise<Element, Head::kSize>, FindChannels<Head::kSize>,
                Quantise<Element, Head::kSize>, CorrectMeans<Head::kSize>>();
    });

}  // namespace

}  // namespace jax_attn::fp8
