// The Hopper forward kernels that have features. They compile beside the plain ones.
#include "cuda/sm90/forward_launch.h"

namespace jax_attn::sm90 {

void run_with_features(ForwardCall call) {
  using gpu::Biased, gpu::Capped, gpu::Dropping, gpu::General, gpu::OnlyBiased, gpu::Patterned;
  with_narrow_element(call.problem.element_type, [&]<class Element>(Element) {
    gpu::with_first_serving<Kernel<ForwardWithBias<32>, OnlyBiased>,
                            Kernel<ForwardWithBias<64>, OnlyBiased>,
                            Kernel<ForwardWithBias<128>, Biased>, Kernel<Forward64Short, Patterned>,
                            Kernel<Forward64Short, Dropping>, Kernel<Forward64Short, General>,
                            Kernel<Forward128Lean, Patterned>, Kernel<Forward128Lean, Capped>,
                            Kernel<Forward128Lean, Dropping>, Kernel<Forward128Lean, General>,
                            Kernel<Forward256, Capped>, Kernel<Forward256, General>>(
        call.problem, [&]<class Tiles>(Tiles) { call.run<Element, Tiles>(); });
  });
}

}  // namespace jax_attn::sm90
