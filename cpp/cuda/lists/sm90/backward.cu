#include "cuda/device/sm90/backward/kernel.h"
#include "cuda/lists/list.h"

namespace jax_attn::sm90 {

namespace {

[[maybe_unused]] constexpr cuda::KernelList kKernels(NarrowElements{}, BackwardVariants{},
                                                     []<class Element, class Tiles>(Element,
                                                                                    Tiles) {
                                                       cuda::add<Backward<Element, Tiles>>();
                                                     });

}  // namespace

}  // namespace jax_attn::sm90
