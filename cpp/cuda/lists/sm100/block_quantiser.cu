#include "cuda/device/sm100/swiglu/quantiser.h"
#include "cuda/lists/list.h"

namespace jax_attn::sm100 {

namespace {

[[maybe_unused]] constexpr cuda::KernelList kKernels([] {
  cuda::add<ActivateInBlocks<MxFloat8>, ActivateInBlocks<NvFloat4>>();
});

}  // namespace

}  // namespace jax_attn::sm100
