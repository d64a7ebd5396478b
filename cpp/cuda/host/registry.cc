#include <stdexcept>
#include <typeindex>
#include <unordered_map>

#include "cuda/host/registry.h"

namespace jax_attn::cuda {

namespace {

std::unordered_map<std::type_index, CompiledKernel>& kernels() {
  static std::unordered_map<std::type_index, CompiledKernel> all;
  return all;
}

}  // namespace

void add_kernel(const std::type_info& kernel, CompiledKernel compiled) {
  kernels().emplace(kernel, std::move(compiled));
}

const CompiledKernel& find_kernel(const std::type_info& kernel) {
  const auto found = kernels().find(kernel);
  if (found == kernels().end()) throw std::logic_error("this build lacks " + kernel_name(kernel));
  return found->second;
}

std::vector<std::string> registered_kernels() {
  std::vector<std::string> names;
  for (const auto& [type, compiled] : kernels()) names.push_back(compiled.name);
  return names;
}

}  // namespace jax_attn::cuda
