#include "cuda/device/decoding/quantised.h"
#include "cuda/lists/list.h"

namespace jax_attn::decoding {

namespace {

[[maybe_unused]] constexpr cuda::KernelList kKernels(
    NarrowElements{}, AllQuantisedVariants{}, []<class Element>(Element, auto variants) {
      for_each_type(variants, []<class Tiles>(Tiles) { cuda::add<Quantised<Element, Tiles>>(); });
    });

}  // namespace

}  // namespace jax_attn::decoding
