#include <map>
#include <mutex>
#include <tuple>
#include <typeindex>
#include <vector>

#include "core/program.h"
#include "cuda/host/compiled.h"
#include "cuda/host/context.h"
#include "cuda/host/source.h"

namespace jax_attn::cuda {

namespace {

using Words = std::vector<int32_t>;

// The GPU, and all that decides the source, which takes too long to print for every launch.
using Key = std::tuple<int, std::type_index, uint32_t, Words, Words>;

Words words_of(const Function& function) {
  if (!function) return {};
  return {function.program, function.program + Program(function.program).words()};
}

Compiler compile;
std::mutex mutex;
std::map<Key, LoadedKernel> loaded;

}  // namespace

void use_compiler(Compiler compiler) { compile = std::move(compiler); }

const LoadedKernel& load_compiled(const std::type_info& kernel, const Problem& problem, int ordinal,
                                  int compute_capability) {
  const Key key{ordinal, kernel, compiled_features(problem), words_of(problem.score_function),
                words_of(problem.mask_function)};
  std::unique_lock lock(mutex);
  if (const auto found = loaded.find(key); found != loaded.end()) return found->second;

  // Other threads go on launching meanwhile.
  lock.unlock();
  const Image image = compile(source_of(kernel, problem), compute_capability);
  lock.lock();
  if (const auto found = loaded.find(key); found != loaded.end()) return found->second;

  LoadedKernel own{kernel_name(kernel), nullptr, image.storage_bytes, compute_capability};
  const OutsideCapture outside_capture;
  Module module;
  check(driver().load_module_data(&module, image.machine_code.data()), "loading " + own.name);
  check(driver().get_function(&own.function, module, image.symbol.c_str()), "loading " + own.name);
  return loaded[key] = own;
}

}  // namespace jax_attn::cuda
