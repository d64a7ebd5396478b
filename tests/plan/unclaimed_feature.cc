// Plans calls for every back end, without and then with a feature that no kernel has claimed.
#include <iostream>

#include "cpu/plan.h"
#include "cuda/host/plan.h"
#include "rocm/plan.h"

using namespace jax_attn;

namespace {

template <class Planner>
void print_both(int queries, uint32_t features, Planner plan) {
  for (const uint32_t unclaimed : {0u, 1u << 31}) {
    Problem problem{{ElementType::kBFloat16, 1, queries, 100, 1, 1, 64, 64, 1, 1}};
    problem.static_lower = -100, problem.static_upper = 100;
    problem.quantises = features & kFloat8;
    problem.features = features | unclaimed;
    const Plan found = plan(problem);
    std::cout << (found.kernel ? std::string("kernel ") + found.kernel : found.refusal) << "\n";
  }
}

}  // namespace

int main() {
  print_both(100, 0, [](const Problem& x) { return cpu::plan(x, ForwardBuffers{}); });

  rocm::DryStream amd_stream;
  const rocm::Context amd{{94, 304, 8}, &amd_stream, gpu::Workspace::unlimited()};
  print_both(100, 0, [&](const Problem& x) { return run(x, ForwardBuffers{}, Rounding{}, amd); });
  print_both(100, 0, [&](const Problem& x) { return run(x, BackwardBuffers{}, amd); });

  const auto build = cuda::Build::parse("80 90 100 120");
  cuda::DryStream stream;
  for (const int capability : {80, 86, 90, 100, 120}) {
    const cuda::Context context{cuda::Device::like(capability, 100, build),
                                capability >= 100 ? capability : 0, &stream,
                                gpu::Workspace::unlimited()};
    const auto forward = [&](const Problem& x) { return run(x, ForwardBuffers{}, context); };
    print_both(1, 0, forward);
    print_both(100, 0, forward);
    print_both(100, 0, [&](const Problem& x) { return run(x, BackwardBuffers{}, context); });
    if (capability >= 90) print_both(100, kFloat8, forward);
  }
}
