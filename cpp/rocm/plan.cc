#include <string>

#include "core/support.h"
#include "rocm/gfx942/config.h"
#include "rocm/gfx942/launch.h"
#include "rocm/plan.h"

namespace jax_attn::rocm {

namespace {

constexpr Support kSupport{"gfx942", gfx942::Features::kAll | kPages | kReproducible,
                           gfx942::kLargeHead, gfx942::kMaxTokenChannels};

// `launch(context)` returns the kernel's name.
template <class Launch>
Plan run_if_supported(const Problem& problem, Context context, Launch launch) {
  if (context.device.generation != gfx942::kGeneration) {
    return Plan::refused("the ROCm kernels are for gfx942, and the GPU is a gfx" +
                         std::to_string(context.device.generation) + "x");
  }
  if (!kSupport.takes(problem)) return Plan::refused(kSupport.refusal(problem));
  Plan plan;
  context.workspace.record_peak(&plan.workspace_bytes);
  plan.kernel = launch(context);
  return plan;
}

}  // namespace

Plan run(const Problem& problem, const ForwardBuffers& buffers, Rounding rounding,
         Context context) {
  if (problem.element_type != ElementType::kBFloat16) rounding = Rounding::kNearestEven;
  return run_if_supported(problem, context, [&](const Context& own) {
    if (gfx942::try_decoding(problem, buffers, rounding, own)) return "gfx942 decoding";
    gfx942::forward(problem, buffers, rounding, own);
    return "gfx942 forward";
  });
}

Plan run(const Problem& problem, const BackwardBuffers& buffers, Context context) {
  return run_if_supported(problem, context, [&](const Context& own) {
    gfx942::backward(problem, buffers, own);
    return "gfx942 backward";
  });
}

}  // namespace jax_attn::rocm
