#include "cuda/device/sm100/swiglu/quantiser.h"
#include "cuda/host/kernels/register.h"

namespace jax_attn::sm100 {

namespace {

const cuda::Registration kKernels([] {
  cuda::add<ActivateInBlocks<MxFloat8>, ActivateInBlocks<NvFloat4>>();
});

}  // namespace

}  // namespace jax_attn::sm100
