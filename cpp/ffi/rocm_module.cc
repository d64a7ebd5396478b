// jax_attn._rocm: the ROCm back end's FFI targets.
#include "ffi/call.h"
#include "ffi/module.h"
#include "ffi/rocm_handler.h"
#include "rocm/runtime.h"

namespace jax_attn::ffi {
namespace {

template <auto decode>
xla_ffi::Error handle(xla_ffi::RemainingArgs operands, xla_ffi::RemainingRets results,
                      xla_ffi::Dictionary attributes, rocm::HipStream stream, int32_t device) {
  return report_errors([&] {
    const Call call{operands, results, attributes};
    const auto decoded = decode(call);
    const xla_ffi::AnyBuffer workspace = decode_workspace(call, decoded.results);
    require_aligned_heads(decoded.problem);
    rocm::DeviceStream target(device, stream);
    run_on_rocm(decoded, {rocm::describe_device(device), &target,
                          gpu::Workspace(workspace.untyped_data(), workspace.size_bytes())})
        .require_kernel();
  });
}

auto bind_rocm_call() {
  return bind_call().Ctx<xla_ffi::PlatformStream<rocm::HipStream>>().Ctx<xla_ffi::DeviceOrdinal>();
}

// Not for capture in a graph: the first call on a device loads code, which allocates.
XLA_FFI_DEFINE_HANDLER(kForward, handle<decode_forward>, bind_rocm_call());
XLA_FFI_DEFINE_HANDLER(kBackward, handle<decode_backward>, bind_rocm_call());

nanobind::list code_objects() {
  using namespace rocm;
  nanobind::list images;
  for (const CodeImage& code : {forward_image, backward_image, decoding_image, passes_image}) {
    images.append(nanobind::bytes(code.data, code.bytes));
  }
  return images;
}

}  // namespace
}  // namespace jax_attn::ffi

NB_MODULE(_rocm, module) {
  using namespace jax_attn;
  ffi::describe_module(
      module, {{ffi::kForwardTarget, ffi::kForward}, {ffi::kBackwardTarget, ffi::kBackward}});
  module.attr("compiler") = JAX_ATTN_HIP_COMPILER;
  module.def("code_objects", ffi::code_objects);
}
