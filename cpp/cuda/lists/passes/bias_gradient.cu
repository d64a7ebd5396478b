#include "cuda/device/bias_gradient/kernel.h"
#include "cuda/lists/list.h"

namespace jax_attn::bias_gradient {

namespace {

[[maybe_unused]] constexpr cuda::KernelList kKernels(mma::AllArithmetic{}, Variants{},
                                                     []<class Math, class Features>(Math,
                                                                                    Features) {
                                                       cuda::add<Sum<Math, Features>>();
                                                     });

}  // namespace

}  // namespace jax_attn::bias_gradient
