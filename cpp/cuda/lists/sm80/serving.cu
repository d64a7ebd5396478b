#include "cuda/device/sm80/serving.h"
#include "cuda/lists/list.h"

namespace jax_attn::sm80 {

namespace {

[[maybe_unused]] constexpr cuda::KernelList kKernels(mma::AllArithmetic{}, []<class Math>(Math) {
  for_each_type(ServingVariants<Math>{}, []<class Tiles>(Tiles) { cuda::add<Serve<Tiles>>(); });
});

}  // namespace

}  // namespace jax_attn::sm80
