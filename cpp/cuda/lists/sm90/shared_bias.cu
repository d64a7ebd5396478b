#include "cuda/device/sm90/backward/passes.h"
#include "cuda/device/sm90/shared_bias/kernel.h"
#include "cuda/lists/list.h"

namespace jax_attn::sm90 {

namespace {

[[maybe_unused]] constexpr cuda::KernelList kKernels(SharedBiasVariants{}, []<class Tiles>(Tiles) {
  using Scratch = typename Tiles::Scratch;
  cuda::add<SharedBiasBackward<Tiles>, BackwardPrologue<BFloat16, Scratch, Tiles::kValueSize>,
            FinishQueryGradient<BFloat16, Scratch>>();
});

}  // namespace

}  // namespace jax_attn::sm90
