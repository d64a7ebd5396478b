// Which calls the CPU kernels take. They allocate for themselves, and so need no workspace.
#pragma once

#include "core/plan.h"
#include "core/support.h"

namespace jax_attn::cpu {

inline constexpr Support kSupport{
    "CPU", General::kAll | Serving::kAll | kFloat32 | kPages | kReproducible | kCacheFeatures};

inline Plan plan(const Problem& problem) {
  return kSupport.takes(problem) ? Plan{"cpu"} : Plan::refused(kSupport.refusal(problem));
}

}  // namespace jax_attn::cpu
