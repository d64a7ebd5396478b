// From an FFI call to the CUDA back end.
#pragma once

#include "cuda/dispatch.h"
#include "ffi/call.h"

namespace jax_attn::ffi {

inline cuda::LaunchContext launch_context(const Call& call, size_t results, cudaStream_t stream,
                                          int device) {
  const xla_ffi::AnyBuffer workspace = decode_workspace(call, results);
  return {cuda::Device::describe(device), stream,
          gpu::Workspace(workspace.untyped_data(), workspace.size_bytes())};
}

inline void cuda_forward(const Call& call, cudaStream_t stream, int device) {
  const auto [problem, buffers] = decode_forward(call);
  cuda::forward(problem, buffers, launch_context(call, kForwardResults, stream, device));
}

inline void cuda_backward(const Call& call, cudaStream_t stream, int device) {
  const auto [problem, buffers] = decode_backward(call);
  cuda::backward(problem, buffers, launch_context(call, kBackwardResults, stream, device));
}

}  // namespace jax_attn::ffi
