// jax_attn._cuda: the CUDA back end's FFI targets.
#include "cuda/dispatch.h"
#include "ffi/call.h"
#include "ffi/module.h"

namespace jax_attn::ffi {
namespace {

template <auto decode, auto run, size_t kResults>
xla_ffi::Error handle(xla_ffi::RemainingArgs operands, xla_ffi::RemainingRets results,
                      uint32_t optional_operands, float scale, int32_t lower, int32_t upper,
                      cudaStream_t stream, int32_t device) {
  return report_errors([&] {
    const Call call{operands, results, optional_operands, scale, lower, upper};
    const auto [problem, buffers] = decode(call);
    const xla_ffi::AnyBuffer workspace = decode_workspace(call, kResults);
    run(problem, buffers,
        {cuda::Device::describe(device), stream,
         gpu::Workspace(workspace.untyped_data(), workspace.size_bytes())});
  });
}

auto bind_cuda_call() {
  return bind_call().Ctx<xla_ffi::PlatformStream<cudaStream_t>>().Ctx<xla_ffi::DeviceOrdinal>();
}

// The launchers neither allocate nor synchronise, so XLA may capture them in a CUDA graph.
XLA_FFI_DEFINE_HANDLER(kForward, (handle<decode_forward, cuda::forward, kForwardResults>),
                       bind_cuda_call(), {xla_ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kBackward, (handle<decode_backward, cuda::backward, kBackwardResults>),
                       bind_cuda_call(), {xla_ffi::Traits::kCmdBufferCompatible});

}  // namespace
}  // namespace jax_attn::ffi

NB_MODULE(_cuda, module) {
  using namespace jax_attn;
  ffi::describe_module(module, ffi::kForward, ffi::kBackward);
}
