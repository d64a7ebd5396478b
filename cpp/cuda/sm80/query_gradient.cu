// One half of the portable backward pass. The halves compile side by side.
#include "cuda/sm80/backward.h"

namespace jax_attn::sm80 {

template void backward<Side::kQueries>(const Problem&, const BackwardBuffers&,
                                       cuda::StatisticsArrays, cuda::LaunchContext);

}  // namespace jax_attn::sm80
