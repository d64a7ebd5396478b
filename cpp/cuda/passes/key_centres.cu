#include "cuda/passes/key_centres.h"
#include "cuda/passes/lanes.h"
#include "cuda/warp/chunks.h"
#include "gpu/key_centres.h"

namespace jax_attn::cuda {

struct Floats {
  template <class Element>
  JAX_ATTN_DEVICE static float widen(uint32_t word, int index) {
    return warp::unpack<Element>(&word, index);
  }

  template <class Element>
  JAX_ATTN_DEVICE static uint32_t pack(const float* values) {
    if constexpr (sizeof(Element) == sizeof(float)) {
      return ptx::bits_of(values[0]);
    } else {
      return ptx::pack<Element>(values[0], values[1]);
    }
  }

  JAX_ATTN_DEVICE static float bias_at(const Bias& bias, int64_t offset) {
    const bool is_float = bias.type == ElementType::kFloat32;
    // The upper half of a float is a bfloat16, which is close enough.
    const uint32_t bits =
        static_cast<const uint16_t*>(bias.data)[is_float ? 2 * offset + 1 : offset];
    return bias.type == ElementType::kFloat16 ? widen<Float16>(bits, 0) : widen<BFloat16>(bits, 0);
  }
};

template <class Element>
__global__ void __launch_bounds__(gpu::kCentreThreads, 16)
    centres_kernel(const __grid_constant__ gpu::CentreParams params) {
  gpu::find_centres<Lanes, Element, Floats>(params, ptx::shared_storage<gpu::CentreStorage>());
}

void find_key_centres(const Problem& problem, const BackwardBuffers& buffers, cudaStream_t stream) {
  if (!buffers.centring) return;
  const auto kernel = with_element(problem.element_type,
                                   []<class Element>(Element) { return &centres_kernel<Element>; });
  launch("the kernel that finds the keys' centres", kernel,
         {gpu::checked_work_count(CentreTile::count(problem)), gpu::kCentreThreads,
          sizeof(gpu::CentreStorage)},
         stream, gpu::CentreParams{problem, buffers.key, buffers.centring});
}

}  // namespace jax_attn::cuda
