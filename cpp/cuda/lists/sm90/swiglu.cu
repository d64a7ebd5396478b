#include "cuda/device/sm90/swiglu/kernel.h"
#include "cuda/lists/list.h"

namespace jax_attn::sm90 {

namespace {

[[maybe_unused]] constexpr cuda::KernelList kKernels([] {
  cuda::add<Swiglu<BFloat16>, Swiglu<Float8>>();
});

}  // namespace

}  // namespace jax_attn::sm90
