#include "cuda/device/sm80/backward.h"
#include "cuda/lists/list.h"

namespace jax_attn::sm80 {

namespace {

[[maybe_unused]] constexpr cuda::KernelList kKernels(NarrowElements{}, []<class Element>(Element) {
  for_each_type(variants_of<Pass::kAllGradients, Arithmetic<Element>>(), []<class Tiles>(Tiles) {
    cuda::add<Backward<Tiles>, FinishQueryGradient<Tiles>>();
  });
});

}  // namespace

}  // namespace jax_attn::sm80
