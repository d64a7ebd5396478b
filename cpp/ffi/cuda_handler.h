// From an FFI call to the CUDA back end.
#pragma once

#include "cuda/dispatch.h"
#include "ffi/call.h"

namespace jax_attn::ffi {

template <auto decode, auto run>
void run_on_cuda(const Call& call, cudaStream_t stream, int device) {
  const auto decoded = decode(call);
  const xla_ffi::AnyBuffer workspace = decode_workspace(call, decoded.results);
  run(decoded.problem, decoded.buffers, decoded.family,
      {cuda::Device::describe(device), stream,
       gpu::Workspace(workspace.untyped_data(), workspace.size_bytes())});
}

inline constexpr auto cuda_forward = run_on_cuda<decode_forward, cuda::forward>;
inline constexpr auto cuda_backward = run_on_cuda<decode_backward, cuda::backward>;

}  // namespace jax_attn::ffi
