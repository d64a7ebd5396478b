#include "cuda/device/sm90/swiglu/kernel.h"
#include "cuda/host/kernels/register.h"

namespace jax_attn::sm90 {

namespace {

const cuda::Registration kKernels([] { cuda::add<Swiglu<BFloat16>, Swiglu<Float8>>(); });

}  // namespace

}  // namespace jax_attn::sm90
