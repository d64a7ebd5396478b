#include "cuda/dispatch.h"

#include <stdexcept>
#include <string>

#include "cuda/decoding/attention.h"
#include "cuda/sm80/attention.h"
#include "cuda/sm90/attention.h"

namespace jax_attn::cuda {
namespace {

constexpr int kMaxHeadSize = 256;
constexpr int kHeadSizeMultiple = 8;  // every head is to start on 16 bytes

// A build for other GPUs only has no Hopper kernels to link.
#if defined(JAX_ATTN_WITH_SM90)
constexpr bool kHasHopperKernels = true;
#else
constexpr bool kHasHopperKernels = false;
#endif

// Python has asked the same while lowering, unless the program was lowered on another machine.
void require_kernels(const Problem& problem, int family, const Device& device) {
  const std::string gpu = "sm_" + std::to_string(device.compute_capability);
  if (device.compute_capability < sm80::kComputeCapability) {
    throw std::invalid_argument("there is no kernel for " + gpu +
                                "; lower the program on this GPU, or with implementation=\"xla\"");
  }
  const bool runs_hopper =
      kHasHopperKernels && device.compute_capability == sm90::kComputeCapability;
  if (family != 0 && family != sm80::kComputeCapability &&
      !(family == sm90::kComputeCapability && runs_hopper)) {
    throw std::invalid_argument("the program was lowered with JAX_ATTN_KERNELS=sm" +
                                std::to_string(family) + ", which this build cannot run on " + gpu);
  }
  if (int64_t{problem.query_heads} * problem.widest_head() > kMaxPosition) {
    throw std::invalid_argument("the heads of one token may have at most 2^30 channels in all");
  }
  for (const int size : {problem.head_size, problem.value_head_size}) {
    if (size > kMaxHeadSize || size % kHeadSizeMultiple != 0) {
      throw std::invalid_argument(
          "the CUDA kernels take head sizes that are multiples of 8 up to 256, not " +
          std::to_string(size));
    }
  }
}

bool takes_hopper(const Problem& problem, int family, const Device& device) {
  if (family == sm80::kComputeCapability || device.compute_capability != sm90::kComputeCapability ||
      problem.element_type == ElementType::kFloat32) {
    return false;
  }
  // With small heads the work is in the bias, which only the portable kernels load ahead.
  return kHasHopperKernels && (family == sm90::kComputeCapability || !sm80::stages_bias(problem));
}

}  // namespace

void forward(const Problem& problem, const ForwardBuffers& buffers, int family,
             LaunchContext context) {
  require_kernels(problem, family, context.device);
  if (decoding::try_forward(problem, buffers, context)) return;
  if (!takes_hopper(problem, family, context.device))
    return sm80::forward(problem, buffers, context);
  if constexpr (kHasHopperKernels) sm90::forward(problem, buffers, context);
}

void backward(const Problem& problem, const BackwardBuffers& buffers, int family,
              LaunchContext context) {
  require_kernels(problem, family, context.device);
  const bool on_hopper =
      takes_hopper(problem, family, context.device) &&
      !(problem.reproducible && problem.widest_head() > sm90::kMaxReproducibleHeadSize);
  const StatisticsArrays statistics =
      !on_hopper || problem.reproducible || buffers.d_bias.data
          ? StatisticsArrays::take(problem, buffers, context.workspace)
          : StatisticsArrays{.delta = buffers.delta};
  if (!on_hopper) {
    gather_statistics(problem, buffers, statistics, context.stream);
    if (problem.reproducible ||
        !sm80::try_backward_at_once(problem, buffers, statistics, context)) {
      sm80::backward<Side::kKeys>(problem, buffers, statistics, context);
      sm80::backward<Side::kQueries>(problem, buffers, statistics, context);
    }
  } else if constexpr (kHasHopperKernels) {
    sm90::backward(problem, buffers, statistics, context);
  }
  if (buffers.d_bias.data) sm80::bias_gradient(problem, buffers, statistics, context.stream);
}

}  // namespace jax_attn::cuda
