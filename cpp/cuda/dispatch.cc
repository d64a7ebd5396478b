#include "cuda/dispatch.h"

#include <stdexcept>
#include <string>

#include "cuda/decoding/attention.h"
#include "cuda/fp8/limits.h"
#include "cuda/passes/key_centres.h"
#include "cuda/sm100/attention.h"
#include "cuda/sm120/attention.h"
#include "cuda/sm80/attention.h"
#include "cuda/sm90/attention.h"
#include "cuda/sm90/swiglu.h"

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

#if defined(JAX_ATTN_WITH_SM103)
constexpr bool kHasBlackwellKernels = true;
#else
constexpr bool kHasBlackwellKernels = false;
#endif

#if defined(JAX_ATTN_WITH_SM100)
constexpr bool kHasThemForB200 = true;
#else
constexpr bool kHasThemForB200 = false;
#endif

#if defined(JAX_ATTN_WITH_SM120)
constexpr bool kHasSm120Kernels = true;
#else
constexpr bool kHasSm120Kernels = false;
#endif

bool runs_hopper(const Device& device) {
  return kHasHopperKernels && device.compute_capability == sm90::kComputeCapability;
}

bool runs_family(int family, const Device& device) {
  if (family == sm90::kComputeCapability) return runs_hopper(device);
  if (family == sm100::kComputeCapability) {
    return (kHasThemForB200 && device.compute_capability == family) ||
           (kHasBlackwellKernels && device.compute_capability == sm100::kUltraComputeCapability);
  }
  if (family == sm120::kComputeCapability) {
    return runs_hopper(device) || (kHasSm120Kernels && device.compute_capability == family);
  }
  return family == 0 || family == sm80::kComputeCapability;
}

std::string name_of(const Device& device) {
  return "sm_" + std::to_string(device.compute_capability);
}

void require_family(int family, const Device& device) {
  if (runs_family(family, device)) return;
  throw std::invalid_argument("the program was lowered with JAX_ATTN_KERNELS=sm" +
                              std::to_string(family) + ", which this build cannot run on " +
                              name_of(device));
}

// Python has asked the same while lowering, unless the program was lowered on another machine.
void require_kernels(const Problem& problem, int family, const Device& device) {
  const std::string gpu = name_of(device);
  if (device.compute_capability < sm80::kComputeCapability) {
    throw std::invalid_argument("there is no kernel for " + gpu +
                                "; lower the program on this GPU, or with implementation=\"xla\"");
  }
  require_family(family, device);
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

bool allows_hopper(int family, const Device& device) {
  return runs_hopper(device) && (family == 0 || family == sm90::kComputeCapability);
}

bool takes_hopper(const Problem& problem, int family, const Device& device) {
  if (!allows_hopper(family, device) || problem.element_type == ElementType::kFloat32) return false;
  // With small heads the work is in the bias, which the portable kernels load ahead in both passes.
  return family == sm90::kComputeCapability || !sm80::stages_bias(problem);
}

bool takes_blackwell(const Problem& problem, int family) {
  return family == sm100::kComputeCapability && sm100::serves(problem);
}

void fp8_forward(const Problem& problem, const ForwardBuffers& buffers, int family,
                 const LaunchContext& context) {
  if (!fp8::serves(problem)) {
    throw std::invalid_argument(
        "FP8 takes 16-bit heads of up to 128 channels, and no segments, mask, bias, soft cap, "
        "dropout or pages");
  }
  if constexpr (kHasBlackwellKernels) {
    if (takes_blackwell(problem, family)) return sm100::fp8_forward(problem, buffers, context);
  }
  if constexpr (kHasHopperKernels || kHasSm120Kernels) {
    if (family == sm120::kComputeCapability) return sm120::fp8_forward(problem, buffers, context);
  }
  if constexpr (kHasHopperKernels) {
    if (allows_hopper(family, context.device)) return sm90::fp8_forward(problem, buffers, context);
  }
  throw std::invalid_argument("there is no FP8 kernel for " + name_of(context.device) +
                              "; lower the program on this GPU, or without quantize");
}

bool try_backward_at_once(const Problem& problem, const BackwardBuffers& buffers,
                          StatisticsArrays statistics, int family, const LaunchContext& context) {
  if constexpr (kHasBlackwellKernels) {
    if (takes_blackwell(problem, family))
      return sm100::try_backward(problem, buffers, statistics, context);
  }
  return sm80::try_backward_at_once(problem, buffers, statistics, context);
}

}  // namespace

void forward(const Problem& problem, const ForwardBuffers& buffers, int family,
             LaunchContext context) {
  require_kernels(problem, family, context.device);
  if (problem.quantises) return fp8_forward(problem, buffers, family, context);
  if (decoding::try_forward(problem, buffers, context)) return;
  if constexpr (kHasBlackwellKernels) {
    if (takes_blackwell(problem, family)) return sm100::forward(problem, buffers, context);
  }
  if constexpr (kHasHopperKernels) {
    if (takes_hopper(problem, family, context.device) ||
        (allows_hopper(family, context.device) &&
         sm90::stages_small_heads_bias(problem, context.device))) {
      return sm90::forward(problem, buffers, context);
    }
  }
  sm80::forward(problem, buffers, context);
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
    find_key_centres(problem, buffers, context.stream);
    gather_statistics(problem, buffers, statistics, context.stream);
    if (problem.reproducible ||
        !try_backward_at_once(problem, buffers, statistics, family, context)) {
      sm80::backward<Side::kKeys>(problem, buffers, statistics, context);
      sm80::backward<Side::kQueries>(problem, buffers, statistics, context);
    }
  } else if constexpr (kHasHopperKernels) {
    sm90::backward(problem, buffers, statistics, context);
  }
  if (buffers.d_bias.data) sm80::bias_gradient(problem, buffers, statistics, context.stream);
}

void adaln_swiglu(const SwigluCall& call, BlockScales block_scales, int family,
                  LaunchContext context) {
  require_family(family, context.device);
  if constexpr (kHasBlackwellKernels) {
    if (family == sm100::kComputeCapability)
      return sm100::adaln_swiglu(call, block_scales, context);
  }
  if (!runs_hopper(context.device) || block_scales.tiles) {
    throw std::invalid_argument("there is no kernel for adaln_swiglu on " +
                                name_of(context.device) + "; lower the program on this GPU");
  }
  if constexpr (kHasHopperKernels) sm90::adaln_swiglu(call, context);
}

}  // namespace jax_attn::cuda
