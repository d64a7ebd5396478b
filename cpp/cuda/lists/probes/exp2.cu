#include "cuda/device/probes/exp2.h"
#include "cuda/lists/list.h"

namespace jax_attn::probes {

namespace {

[[maybe_unused]] constexpr cuda::KernelList kKernels([] {
  cuda::add<Exp2<Exp2Form::kFloat32>, Exp2<Exp2Form::kBFloat16>, Exp2<Exp2Form::kBFloat16Pair>,
            Exp2<Exp2Form::kPolynomial>>();
});

}  // namespace

}  // namespace jax_attn::probes
