// Which calls the CPU kernels take. They allocate for themselves, and so need no workspace.
#pragma once

#include "core/plan.h"
#include "core/support.h"

namespace jax_attn::cpu {

inline constexpr Support kSupport{
    "CPU", Interpreted::kAll | InterpretedServing::kAll | (kCallFeatures & ~kFloat8)};

inline Plan plan(const Problem& problem) {
  return kSupport.takes(problem) ? Plan{"cpu"} : Plan::refused(kSupport.refusal(problem));
}

}  // namespace jax_attn::cpu
