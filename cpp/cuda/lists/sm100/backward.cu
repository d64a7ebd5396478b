#include "cuda/device/sm100/backward/kernel.h"
#include "cuda/lists/list.h"

namespace jax_attn::sm100 {

namespace {

[[maybe_unused]] constexpr cuda::KernelList kKernels(
    NarrowElements{}, HeadSizes{}, []<class Element, class Head>(Element, Head) {
      using Tiles = BackwardTiles<Element, Head::kSize>;
      cuda::add<Backward<Tiles>, FinishQueryGradient<Tiles>>();
    });

}  // namespace

}  // namespace jax_attn::sm100
