// Launches a kernel of a test, which has no type and is in no list.
#pragma once

#include <string>

#include "cuda/host/runtime.h"
#include "machine/kernels.h"

namespace jax_attn::sim {

// Returns the simulator's report, which is empty if it found nothing.
template <class Params, void (*kKernel)(Params)>
const char* report_on(const char* name, cuda::Grid grid, int shared_bytes, const Params& params) {
  static std::string report;
  try {
    cuda::DeviceStream(nullptr, 0)
        .launch({name, &cuda::function_object<Params, kKernel>, shared_bytes, 0}, grid, &params);
    report.clear();
  } catch (const std::exception& error) {
    report = error.what();
  }
  return report.c_str();
}

}  // namespace jax_attn::sim
