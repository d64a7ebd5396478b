#include "cuda/device/sm80/backward.h"
#include "cuda/lists/list.h"

namespace jax_attn::sm80 {

namespace {

[[maybe_unused]] constexpr cuda::KernelList kKernels(AllArithmetic{}, []<class Math>(Math) {
  for_each_type(variants_of<Pass::kKeyGradient, Math>(),
                []<class Tiles>(Tiles) { cuda::add<Backward<Tiles>>(); });
});

}  // namespace

}  // namespace jax_attn::sm80
