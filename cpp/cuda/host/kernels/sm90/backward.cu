#include "cuda/device/sm90/backward/kernel.h"
#include "cuda/host/kernels/register.h"

namespace jax_attn::sm90 {

namespace {

const cuda::Registration kKernels(NarrowElements{}, BackwardVariants{},
                                  []<class Element, class Tiles>(Element, Tiles) {
                                    cuda::add<Backward<Element, Tiles>>();
                                  });

}  // namespace

}  // namespace jax_attn::sm90
