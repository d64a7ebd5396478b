#include "cuda/device/bias_gradient/kernel.h"
#include "cuda/host/kernels/register.h"

namespace jax_attn::bias_gradient {

namespace {

const cuda::Registration kKernels(mma::AllArithmetic{}, Variants{},
                                  []<class Math, class Features>(Math, Features) {
                                    cuda::add<Sum<Math, Features>>();
                                  });

}  // namespace

}  // namespace jax_attn::bias_gradient
