// From an FFI call to the CUDA back end.
#pragma once

#include "cuda/host/plan.h"
#include "cuda/host/runtime.h"
#include "ffi/append_call.h"
#include "ffi/call.h"
#include "ffi/swiglu_call.h"

namespace jax_attn::ffi {

inline gpu::Workspace workspace_of(const Call& call, size_t results) {
  const xla_ffi::AnyBuffer buffer = decode_workspace(call, results);
  return {buffer.untyped_data(), static_cast<int64_t>(buffer.size_bytes())};
}

template <auto decode>
void cuda_attention(const Call& call, cuda::StreamHandle stream, int ordinal) {
  const auto decoded = decode(call);
  require_aligned_heads(decoded.problem);
  cuda::DeviceStream target(stream, ordinal, &decoded.problem);
  cuda::run(decoded.problem, decoded.buffers,
            {target.device(), decoded.family, &target, workspace_of(call, decoded.results)})
      .require_kernel();
}

inline void cuda_append(const Call& call, cuda::StreamHandle stream, int ordinal) {
  const DecodedAppend decoded = decode_append(call);
  cuda::DeviceStream target(stream, ordinal);
  cuda::run(decoded.call, {target.device(), decoded.family, &target, {nullptr, 0}})
      .require_kernel();
}

inline void cuda_adaln_swiglu(const Call& call, cuda::StreamHandle stream, int ordinal) {
  const DecodedSwiglu decoded = decode_swiglu(call);
  cuda::DeviceStream target(stream, ordinal);
  cuda::run(decoded.call, decoded.block_scales,
            {target.device(), decoded.family, &target, workspace_of(call, kSwigluResults)})
      .require_kernel();
}

inline constexpr auto cuda_forward = cuda_attention<decode_forward>;
inline constexpr auto cuda_backward = cuda_attention<decode_backward>;
inline constexpr auto cuda_tangent = cuda_attention<decode_tangent>;

}  // namespace jax_attn::ffi
