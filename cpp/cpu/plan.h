// Which calls the CPU kernels take. They allocate for themselves, and so need no workspace.
#pragma once

#include <type_traits>

#include "core/buffers.h"
#include "core/plan.h"
#include "core/support.h"

namespace jax_attn::cpu {

inline constexpr Support kSupport{
    "CPU", Interpreted::kAll | InterpretedServing::kAll | (kCallFeatures & ~kFloat8)};

inline constexpr Support kTangentSupport{"CPU tangent", kPattern | kReproducible | kFloat32};

template <class Buffers>
Plan plan(const Problem& problem, const Buffers&) {
  const Support& support = std::is_same_v<Buffers, TangentBuffers> ? kTangentSupport : kSupport;
  return support.takes(problem) ? Plan{"cpu"} : Plan::refused(support.refusal(problem));
}

}  // namespace jax_attn::cpu
