#include "cpu/dispatch.h"

#include <atomic>
#include <stdexcept>

#include "core/tiling.h"
#include "cpu/kernels.h"

namespace jax_attn::cpu {
namespace {

std::vector<const Kernels*> usable_kernels() {
  std::vector<const Kernels*> usable;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl")) {
      usable.push_back(&avx512_kernels);
    }
    usable.push_back(&avx2_kernels);
  }
#endif
  usable.push_back(&baseline_kernels);
  return usable;
}

std::atomic<const Kernels*>& kernels_in_use() {
  static std::atomic<const Kernels*> kernels = usable_kernels().front();
  return kernels;
}

// dQ of one key head's group. Each part sums on its own, and the last to finish adds the parts in
// their order, so the result does not depend on which thread ran what.
class QueryGradientParts {
 public:
  void resize(int parts) {
    parts_.resize(parts);
    unfinished_ = parts;
  }

  float* start(int part, int64_t floats) {
    parts_[part].resize(floats);
    return parts_[part].data();
  }

  // The total, if this was the last part; otherwise nothing.
  std::vector<float> finish_one() {
    if (--unfinished_ > 0) return {};
    std::vector<float> total = std::move(parts_.front());
    for (size_t part = 1; part < parts_.size(); ++part) {
      for (size_t i = 0; i < total.size(); ++i) total[i] += parts_[part][i];
    }
    parts_.clear();
    return total;
  }

 private:
  std::vector<std::vector<float>> parts_;
  std::atomic<int> unfinished_ = 0;
};

}  // namespace

void forward(const Problem& problem, const ForwardBuffers& buffers, const ThreadPool& pool) {
  const Kernels& kernels = *kernels_in_use();
  const int tiles = ceil_div(problem.queries, kHeldTile);
  const Schedule sequence = Schedule::make(1, problem.query_heads, tiles, problem.group_size(),
                                           last_rows_see_more(problem.static_visibility(), true));
  parallel_for(pool, int64_t{problem.batch} * sequence.size(), [&](int64_t index) {
    WorkItem work = sequence[index % sequence.size()];
    work.batch = index / sequence.size();
    kernels.forward(problem, buffers, work);
  });
}

void backward(const Problem& problem, const BackwardBuffers& buffers, const ThreadPool& pool) {
  constexpr int kTasksPerThread = 2;  // fewer would leave threads idle at the end
  const Kernels& kernels = *kernels_in_use();
  const int64_t groups = int64_t{problem.batch} * problem.key_heads;
  const int parts = clamp<int64_t>(ceil_div<int64_t>(kTasksPerThread * pool.threads, groups), 1,
                                   ceil_div(problem.keys, kHeldTile));
  std::vector<QueryGradientParts> query_gradients(groups);
  for (QueryGradientParts& gradient : query_gradients) gradient.resize(parts);

  parallel_for(pool, groups * parts, [&](int64_t index) {
    const int64_t group = index / parts;
    const BackwardTask task{.batch = static_cast<int>(group / problem.key_heads),
                            .key_head = static_cast<int>(group % problem.key_heads),
                            .part = static_cast<int>(index % parts),
                            .parts = parts};
    QueryGradientParts& gradient = query_gradients[group];
    kernels.backward(problem, buffers, task,
                     gradient.start(task.part, query_gradient_floats(problem)));
    const std::vector<float> total = gradient.finish_one();
    if (!total.empty()) kernels.store_query_gradient(problem, buffers, task, total.data());
  });
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels* kernels : usable_kernels()) names.push_back(kernels->instruction_set);
  return names;
}

void use_instruction_set(const std::string& name) {
  for (const Kernels* kernels : usable_kernels()) {
    if (name == kernels->instruction_set) return kernels_in_use().store(kernels);
  }
  throw std::invalid_argument("this processor cannot run the instruction set " + name);
}

}  // namespace jax_attn::cpu
