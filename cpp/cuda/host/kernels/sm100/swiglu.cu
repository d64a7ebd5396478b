#include "cuda/device/sm100/swiglu/kernel.h"
#include "cuda/host/kernels/register.h"

namespace jax_attn::sm100 {

namespace {

const cuda::Registration kKernels([] {
  cuda::add<Swiglu<BFloat16>, Swiglu<Float8>, Swiglu<MxFloat8>, Swiglu<NvFloat4>>();
});

}  // namespace

}  // namespace jax_attn::sm100
