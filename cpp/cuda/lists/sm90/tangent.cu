#include "cuda/device/sm90/tangent/kernel.h"
#include "cuda/lists/list.h"

namespace jax_attn::sm90 {

namespace {

[[maybe_unused]] constexpr cuda::KernelList kKernels(NarrowElements{}, []<class Element>(Element) {
  for_each_type(TangentVariants{},
                []<class Tiles>(Tiles) { cuda::add<Tangent<Element, Tiles>>(); });
});

}  // namespace

}  // namespace jax_attn::sm90
