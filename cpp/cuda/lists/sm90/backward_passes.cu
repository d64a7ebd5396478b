#include "cuda/device/sm90/backward/passes.h"
#include "cuda/lists/list.h"

namespace jax_attn::sm90 {

namespace {

// The reproducible kernels have the prologues of these too.
[[maybe_unused]] constexpr cuda::KernelList kKernels(
    NarrowElements{}, BackwardVariants{}, []<class Element, class Tiles>(Element, Tiles) {
      cuda::add<PrologueFor<Element, Tiles>>();
      if constexpr (!Tiles::kTakesWholeHeads)
        cuda::add<FinishQueryGradient<Element, ScratchFor<Tiles>>>();
    });

}  // namespace

}  // namespace jax_attn::sm90
