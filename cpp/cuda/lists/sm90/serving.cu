#include "cuda/device/sm90/serving/kernel.h"
#include "cuda/lists/list.h"

namespace jax_attn::sm90 {

namespace {

[[maybe_unused]] constexpr cuda::KernelList kKernels(NarrowElements{}, ServingVariants{},
                                                     []<class Element, class Tiles>(Element,
                                                                                    Tiles) {
                                                       cuda::add<Serve<Element, Tiles>>();
                                                     });

}  // namespace

}  // namespace jax_attn::sm90
