#include "cuda/device/decoding/kernel.h"
#include "cuda/lists/list.h"

namespace jax_attn::decoding {

namespace {

[[maybe_unused]] constexpr cuda::KernelList kKernels(mma::AllArithmetic{}, []<class Math>(Math) {
  for_each_type(Variants<Math>{}, []<class Tiles>(Tiles) { cuda::add<Forward<Tiles>>(); });
});

}  // namespace

}  // namespace jax_attn::decoding
