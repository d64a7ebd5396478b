#include "cuda/device/sm90/forward/kernel.h"
#include "cuda/host/kernels/register.h"

namespace jax_attn::sm90 {

namespace {

const cuda::Registration kKernels(NarrowElements{}, FeaturedForwardVariants{},
                                  []<class Element, class Tiles>(Element, Tiles) {
                                    cuda::add<Forward<Element, Tiles>>();
                                  });

}  // namespace

}  // namespace jax_attn::sm90
