#include "cuda/device/sm100/swiglu/kernel.h"
#include "cuda/lists/list.h"

namespace jax_attn::sm100 {

namespace {

[[maybe_unused]] constexpr cuda::KernelList kKernels([] {
  cuda::add<Swiglu<BFloat16>, Swiglu<Float8>, Swiglu<MxFloat8>, Swiglu<NvFloat4>>();
});

}  // namespace

}  // namespace jax_attn::sm100
