// Kernels as the simulated driver has them, in place of cuda/host/images.cc.
#pragma once

#include <cstddef>
#include <string>
#include <typeinfo>
#include <vector>

#include "cuda/host/images.h"

namespace jax_attn::cuda {

// A kernel with the type of its parameters erased.
struct FunctionObject {
  void (*invoke)(const void* params);
  size_t params_bytes;
};

template <class Params, void (*kKernel)(Params)>
inline FunctionObject function_object{
    [](const void* params) { kKernel(*static_cast<const Params*>(params)); }, sizeof(Params)};

void add_kernel(const std::type_info& kernel, FunctionHandle function, int storage_bytes);
std::vector<std::string> kernel_names();

}  // namespace jax_attn::cuda
