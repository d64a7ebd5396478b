#include "cuda/device/sm80/tangent.h"
#include "cuda/lists/list.h"

namespace jax_attn::sm80 {

namespace {

[[maybe_unused]] constexpr cuda::KernelList kKernels(AllArithmetic{}, []<class Math>(Math) {
  for_each_type(variants_of<Pass::kTangent, Math>(),
                []<class Tiles>(Tiles) { cuda::add<Tangent<Tiles>>(); });
});

}  // namespace

}  // namespace jax_attn::sm80
