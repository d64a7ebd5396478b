// The source of a kernel that is compiled for its call: one whose features are PerCall.
//
// It names the kernel `generated::Entry`, with just the features that the call has and with code
// for its functions (see device/scores/function.h). All of it comes from tables here and from
// numbers, so no name or text of the user's reaches the compiler.
#pragma once

#include <string>
#include <typeinfo>

#include "core/problem.h"

namespace jax_attn::cuda {

bool is_per_call(const std::type_info& kernel);

// The features on which the source depends.
inline uint32_t compiled_features(const Problem& problem) {
  return problem.features & (~kCallFeatures | kReproduciblePages);
}

std::string source_of(const std::type_info& kernel, const Problem& problem);

}  // namespace jax_attn::cuda
