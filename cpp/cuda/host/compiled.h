// Loads the kernels that are compiled for their calls (source.h), once for each GPU.
#pragma once

#include <functional>
#include <string>
#include <typeinfo>

#include "core/problem.h"
#include "cuda/host/images.h"

namespace jax_attn::cuda {

struct Image {
  std::string machine_code;
  std::string symbol;
  int storage_bytes;
};

// It may be called from several threads at once.
using Compiler = std::function<Image(const std::string& source, int compute_capability)>;

// Before the first call.
void use_compiler(Compiler compiler);

const LoadedKernel& load_compiled(const std::type_info& kernel, const Problem& problem, int ordinal,
                                  int compute_capability);

}  // namespace jax_attn::cuda
