// jax_attn._cuda: the CUDA back end's FFI targets.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>

#include "cuda/host/compiled.h"
#include "cuda/host/images.h"
#include "ffi/cuda_handler.h"
#include "ffi/module.h"
#include "ffi/probe_call.h"

namespace jax_attn::ffi {
namespace {

template <auto run>
xla_ffi::Error handle(xla_ffi::RemainingArgs operands, xla_ffi::RemainingRets results,
                      xla_ffi::Dictionary attributes, cuda::StreamHandle stream, int32_t device) {
  return report_errors([&] { run({operands, results, attributes}, stream, device); });
}

auto bind_cuda_call() {
  return bind_call()
      .Ctx<xla_ffi::PlatformStream<cuda::StreamHandle>>()
      .Ctx<xla_ffi::DeviceOrdinal>();
}

// Python has NVRTC and the cache. Lowering has usually started it on this source already.
cuda::Image compile_in_python(const std::string& source, int compute_capability) {
  namespace nb = nanobind;
  const nb::gil_scoped_acquire gil;
  try {
    const nb::object image = nb::module_::import_("jax_attn._backends.compiler")
                                 .attr("image_of")(source, compute_capability);
    const nb::bytes cubin(image.attr("cubin"));
    return {{cubin.c_str(), cubin.size()},
            nb::cast<std::string>(image.attr("symbol")),
            nb::cast<int>(image.attr("storage_bytes"))};
  } catch (const nb::python_error& error) {
    throw std::runtime_error(nb::str(error.value()).c_str());
  }
}

// The launchers neither allocate nor synchronise, so XLA may capture them in a CUDA graph.
XLA_FFI_DEFINE_HANDLER(kForward, handle<cuda_forward>, bind_cuda_call(),
                       {xla_ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kBackward, handle<cuda_backward>, bind_cuda_call(),
                       {xla_ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kTangent, handle<cuda_tangent>, bind_cuda_call(),
                       {xla_ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kAppend, handle<cuda_append>, bind_cuda_call(),
                       {xla_ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kSwiglu, handle<cuda_adaln_swiglu>, bind_cuda_call(),
                       {xla_ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kExp2Probe, handle<cuda_exp2_probe>, bind_cuda_call());

}  // namespace
}  // namespace jax_attn::ffi

NB_MODULE(_cuda, module) {
  using namespace jax_attn;
  ffi::describe_module(module, {{ffi::kForwardTarget, ffi::kForward},
                                {ffi::kBackwardTarget, ffi::kBackward},
                                {ffi::kTangentTarget, ffi::kTangent},
                                {ffi::kAppendTarget, ffi::kAppend},
                                {ffi::kSwigluTarget, ffi::kSwiglu},
                                {"jax_attn_exp2_probe_v1", ffi::kExp2Probe}});
  cuda::use_compiler(ffi::compile_in_python);
  module.attr("architectures") = JAX_ATTN_ARCHITECTURES;
  module.def("use_images_in", cuda::use_images_in);
  module.attr("cuda_version") = JAX_ATTN_CUDA_VERSION;
}
