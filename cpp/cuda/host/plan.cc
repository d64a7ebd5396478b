#include <span>

#include "cuda/host/launchers/launchers.h"
#include "cuda/host/plan.h"

namespace jax_attn::cuda {

namespace {

template <class Buffers>
struct Candidate {
  const char* name;
  Family family;
  const Support& support;
  bool (*launch)(const Problem&, const Buffers&, Context);
};

// A call goes to the first that runs on the device, supports it and does not pass it on.
constexpr Candidate<ForwardBuffers> kForward[] = {
    {"sm100 serving", kSm100, kSm100ServingSupport, sm100_serving},
    {"sm90 serving", kSm90, kServingSupport, sm90_serving},
    {"sm80 serving", kSm80, kServingSupport, sm80_serving},
    {"sm80 serving", kSm80, kFloat32ServingSupport, sm80_serving},
    {"few-keys forward", kSm80, kFewKeysSupport, few_keys_forward},
    {"decoding", kSm80, kDecodingSupport, decoding_forward},
    {"sm100 forward", kSm100, kSm100ForwardSupport, sm100_forward},
    {"sm90 forward", kSm90, kSm90ForwardSupport, sm90_forward},
    {"sm80 forward", kSm80, kSm80Support, sm80_forward},
    {"sm90 wide serving", kSm90, kWideServingSupport, sm90_wide_serving},
    {"sm80 wide serving", kSm80, kWideServingSupport, sm80_wide_serving},
    {"sm90 wide forward", kSm90, kWideSupport, sm90_wide_forward},
    {"sm80 wide forward", kSm80, kWideSupport, sm80_wide_forward},
};

constexpr Candidate<ForwardBuffers> kFp8Forward[] = {
    {"sm100 FP8 forward", kSm100, kSm100Fp8Support, sm100_fp8_forward},
    {"sm120 FP8 forward", kSm120, kFp8Support, sm120_fp8_forward},
    {"sm90 FP8 forward", kSm90, kSm90Fp8Support, sm90_fp8_forward},
};

constexpr Candidate<BackwardBuffers> kBackward[] = {
    {"sm90 few-keys backward", kSm90, kSm90FewKeysSupport, sm90_few_keys_backward},
    {"few-keys backward", kSm80, kFewKeysBackwardSupport, few_keys_backward},
    {"sm100 backward", kSm100, kSm100BackwardSupport, sm100_backward},
    {"sm90 shared-bias backward", kSm90, kSm90SharedBiasSupport, sm90_shared_bias_backward},
    {"sm90 backward", kSm90, kSm90BackwardSupport, sm90_backward},
    {"sm90 two-pass backward", kSm90, kSm90TwoPassSupport, sm90_two_pass_backward},
    {"sm80 backward", kSm80, kSm80OnePassSupport, sm80_one_pass_backward},
    {"sm80 two-pass backward", kSm80, kSm80Support, sm80_two_pass_backward},
    {"sm90 wide backward", kSm90, kSm90WideBackwardSupport, sm90_wide_backward},
    {"sm80 wide backward", kSm80, kWideSupport, sm80_wide_backward},
};

constexpr Candidate<BackwardBuffers> kSelectedBackward[] = {
    {"sm80 top-k backward", kSm80, kSelectedBackwardSupport, selected_backward},
};

constexpr Candidate<TangentBuffers> kTangent[] = {
    {"sm90 tangent", kSm90, kSm90TangentSupport, sm90_tangent},
    {"sm80 tangent", kSm80, kSm80TangentSupport, sm80_tangent},
};

// Of the candidates that support the call, it names the device's own or else the last. If none
// does, the one that lacks the fewest features gives its reason.
template <class Buffers>
std::string refusal(std::span<const Candidate<Buffers>> candidates, const Problem& problem,
                    const Context& context) {
  Family able = kNoneChosen;
  const Support* closest = &candidates.front().support;
  for (const auto& [name, family, support, launch] : candidates) {
    const bool has_own = able != kNoneChosen && able == opt_in_family(context.device);
    if (support.takes(problem) && !has_own) able = family;
    if (count_ones(support.unclaimed(problem)) <= count_ones(closest->unclaimed(problem)))
      closest = &support;
  }
  return able == kNoneChosen ? closest->refusal(problem)
                             : why_not(able, context.device, context.chosen_family);
}

template <class Buffers>
Plan run_first(std::span<const Candidate<Buffers>> candidates, const Problem& problem,
               const Buffers& buffers, Context context) {
  if (auto reason = device_refusal(context.device, context.chosen_family); !reason.empty()) {
    return Plan::refused(reason);
  }
  for (const auto& [name, family, support, launch] : candidates) {
    if (!runs(family, context.device, context.chosen_family) || !support.takes(problem)) continue;
    Plan plan{name};
    context.workspace.record_peak(&plan.workspace_bytes);
    if (launch(problem, buffers, context)) return plan;
  }
  return Plan::refused(refusal(candidates, problem, context));
}

}  // namespace

Plan run(const Problem& problem, const ForwardBuffers& buffers, Context context) {
  if (problem.quantises && !(problem.or_16_bits && is_faster_in_16_bits(problem, context)))
    return run_first<ForwardBuffers>(kFp8Forward, problem, buffers, context);
  Problem unquantised = problem;
  unquantised.quantises = false, unquantised.features &= ~kFloat8;
  return run_first<ForwardBuffers>(kForward, unquantised, buffers, context);
}

Plan run(const Problem& problem, const BackwardBuffers& buffers, Context context) {
  return problem.selects_keys
             ? run_first<BackwardBuffers>(kSelectedBackward, problem, buffers, context)
             : run_first<BackwardBuffers>(kBackward, problem, buffers, context);
}

Plan run(const Problem& problem, const TangentBuffers& buffers, Context context) {
  return run_first<TangentBuffers>(kTangent, problem, buffers, context);
}

Plan run(const AppendCall& call, Context context) {
  const std::string reason = device_refusal(context.device, context.chosen_family);
  return reason.empty() ? append(call, context) : Plan::refused(reason);
}

Plan run(const SwigluCall& call, BlockScales block_scales, Context context) {
  if (auto reason = device_refusal(context.device, context.chosen_family); !reason.empty()) {
    return Plan::refused(reason);
  }
  const bool needs_sm100 = block_scales.tiles || opt_in_family(context.device) == kSm100;
  const Family family = needs_sm100 ? kSm100 : kSm90;
  if (!runs(family, context.device, context.chosen_family)) {
    return Plan::refused(why_not(family, context.device, context.chosen_family));
  }
  Plan plan{needs_sm100 ? "sm100 SwiGLU" : "sm90 SwiGLU"};
  context.workspace.record_peak(&plan.workspace_bytes);
  needs_sm100 ? sm100_swiglu(call, block_scales, context) : sm90_swiglu(call, context);
  return plan;
}

}  // namespace jax_attn::cuda
