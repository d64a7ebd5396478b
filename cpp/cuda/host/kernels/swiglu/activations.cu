#include "cuda/device/swiglu/kernels.h"
#include "cuda/host/kernels/register.h"

namespace jax_attn::swiglu {

namespace {

const cuda::Registration kKernels([] { cuda::add<Activate<BFloat16>, Activate<Float8>>(); });

}  // namespace

}  // namespace jax_attn::swiglu
