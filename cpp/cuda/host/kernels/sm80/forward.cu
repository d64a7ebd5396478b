#include "cuda/device/sm80/forward.h"
#include "cuda/host/kernels/register.h"

namespace jax_attn::sm80 {

namespace {

const cuda::Registration kKernels(AllArithmetic{}, []<class Math>(Math) {
  for_each_type(variants_of<Pass::kForward, Math>(),
                []<class Tiles>(Tiles) { cuda::add<Forward<Tiles>>(); });
});

}  // namespace

}  // namespace jax_attn::sm80
