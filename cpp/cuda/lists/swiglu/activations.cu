#include "cuda/device/swiglu/kernels.h"
#include "cuda/lists/list.h"

namespace jax_attn::swiglu {

namespace {

[[maybe_unused]] constexpr cuda::KernelList kKernels([] {
  cuda::add<Activate<BFloat16>, Activate<Float8>>();
});

}  // namespace

}  // namespace jax_attn::swiglu
