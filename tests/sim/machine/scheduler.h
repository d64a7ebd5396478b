// Runs a grid, a fiber a thread.
#pragma once

#include <optional>
#include <string>

#include "cuda/host/driver.h"

namespace jax_attn::sim {

// A kernel with its parameters, their type erased.
struct KernelCall {
  void (*invoke)(const void* params);
  const void* params;
  size_t params_bytes;
};

// Returns the report of the first fault, if there is one.
std::optional<std::string> run_grid(const cuda::LaunchConfig& config, const KernelCall& call);

int cluster_blocks(const cuda::LaunchConfig& config);

}  // namespace jax_attn::sim
