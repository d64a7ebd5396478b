#include <cxxabi.h>
#include <cstdlib>
#include <memory>
#include <string_view>

#include "cuda/host/context.h"

namespace jax_attn::cuda {

std::string kernel_name(const std::type_info& kernel) {
  constexpr std::string_view kNamespace = "jax_attn::";
  const std::unique_ptr<char, void (*)(void*)> demangled(
      abi::__cxa_demangle(kernel.name(), nullptr, nullptr, nullptr), std::free);
  std::string name = demangled.get();
  for (size_t at; (at = name.find(kNamespace)) != name.npos;) name.erase(at, kNamespace.size());
  return name;
}

}  // namespace jax_attn::cuda
