#include "cuda/device/decoding/kernel.h"
#include "cuda/host/kernels/register.h"

namespace jax_attn::decoding {

namespace {

const cuda::Registration kKernels(mma::AllArithmetic{}, []<class Math>(Math) {
  for_each_type(Variants<Math>{}, []<class Tiles>(Tiles) { cuda::add<Forward<Tiles>>(); });
});

}  // namespace

}  // namespace jax_attn::decoding
