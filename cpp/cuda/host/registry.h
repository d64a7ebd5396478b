// The compiled kernels, by their types.
//
// Each file in kernels/ registers some as the module loads, and those files are all that nvcc
// compiles.
#pragma once

#include <string>
#include <typeinfo>
#include <vector>

#include "cuda/host/runtime.h"

namespace jax_attn::cuda {

struct CompiledKernel {
  std::string name;
  void (*launch)(const char* name, Grid grid, cudaStream_t stream, const void* params);
};

void add_kernel(const std::type_info& kernel, CompiledKernel compiled);
const CompiledKernel& find_kernel(const std::type_info& kernel);
std::vector<std::string> registered_kernels();

}  // namespace jax_attn::cuda
