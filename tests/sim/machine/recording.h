// What a launch gave its kernel, for checkers that run the same kernel's PTX.
#pragma once

#include <string>

#include "machine/scheduler.h"

namespace jax_attn::sim {

void record_launch(const cuda::LaunchConfig& config, const KernelCall& call);

// As JSON: the latest of those that have not been taken.
std::string take_launches();

}  // namespace jax_attn::sim
