#include "cuda/device/sm90/forward/kernel.h"
#include "cuda/lists/list.h"

namespace jax_attn::sm90 {

namespace {

[[maybe_unused]] constexpr cuda::KernelList kKernels(NarrowElements{}, PlainForwardVariants{},
                                                     []<class Element, class Tiles>(Element,
                                                                                    Tiles) {
                                                       cuda::add<Forward<Element, Tiles>>();
                                                     });

}  // namespace

}  // namespace jax_attn::sm90
