#include <cxxabi.h>
#include <cstdlib>
#include <memory>
#include <stdexcept>
#include <string_view>

#include "cuda/host/context.h"

namespace jax_attn::cuda {

std::string demangled(const char* symbol) {
  constexpr std::string_view kNamespace = "jax_attn::";
  const std::unique_ptr<char, void (*)(void*)> text(
      abi::__cxa_demangle(symbol, nullptr, nullptr, nullptr), std::free);
  if (!text) throw std::runtime_error(std::string("cannot demangle ") + symbol);
  std::string name = text.get();
  for (size_t at; (at = name.find(kNamespace)) != name.npos;) name.erase(at, kNamespace.size());
  return name;
}

}  // namespace jax_attn::cuda
