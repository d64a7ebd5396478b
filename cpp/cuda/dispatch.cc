#include "cuda/dispatch.h"

#include <stdexcept>
#include <string>

#include "cuda/sm90/attention.h"

namespace jax_attn::cuda {
namespace {

// Python has asked the same while lowering, unless the program was lowered on another machine.
void require_sm90(const Problem& problem, const Device& device) {
  if (device.compute_capability != sm90::kComputeCapability) {
    throw std::invalid_argument("this build has no kernel for sm_" +
                                std::to_string(device.compute_capability) +
                                "; lower the program on this GPU, or with implementation=\"xla\"");
  }
  if (problem.element_type == ElementType::kFloat32) {
    throw std::invalid_argument("the sm90 kernels take bfloat16 or float16, not float32");
  }
  for (const int size : {problem.head_size, problem.value_head_size}) {
    if (size > sm90::kMaxHeadSize || size % sm90::kHeadSizeMultiple != 0) {
      throw std::invalid_argument(
          "the sm90 kernels take head sizes that are multiples of 8 up to 256, not " +
          std::to_string(size));
    }
  }
}

}  // namespace

void forward(const Problem& problem, const ForwardBuffers& buffers, LaunchContext context) {
  require_sm90(problem, context.device);
  sm90::forward(problem, buffers, context);
}

void backward(const Problem& problem, const BackwardBuffers& buffers, LaunchContext context) {
  require_sm90(problem, context.device);
  sm90::backward(problem, buffers, context);
}

}  // namespace jax_attn::cuda
