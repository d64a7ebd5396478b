// From a decoded call to the ROCm back end.
#pragma once

#include "ffi/call.h"
#include "rocm/plan.h"

namespace jax_attn::ffi {

inline Plan run_on_rocm(const Decoded<ForwardBuffers>& call, const rocm::Context& context) {
  return rocm::run(call.problem, call.buffers, call.rounding, context);
}

inline Plan run_on_rocm(const Decoded<BackwardBuffers>& call, const rocm::Context& context) {
  return rocm::run(call.problem, call.buffers, context);
}

inline Plan run_on_rocm(const Decoded<TangentBuffers>&, const rocm::Context&) {
  return Plan::refused("no ROCm kernel computes tangents");
}

}  // namespace jax_attn::ffi
