#include "cuda/device/sm80/shared_bias.h"
#include "cuda/lists/list.h"

namespace jax_attn::sm80 {

namespace {

[[maybe_unused]] constexpr cuda::KernelList kKernels(SharedBiasVariants{}, []<class Tiles>(Tiles) {
  cuda::add<SharedBiasBackward<Tiles>, FinishQueryGradient<Tiles>>();
});

}  // namespace

}  // namespace jax_attn::sm80
