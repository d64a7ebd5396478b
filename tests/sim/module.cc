// What Python loads: the CUDA back end as CPU FFI targets, and the device's settings.
#include "cuda/host/compiled.h"
#include "ffi/cuda_handler.h"
#include "ffi/probe_call.h"
#include "machine/device.h"
#include "machine/kernels.h"
#include "machine/recording.h"

using namespace jax_attn;
using namespace jax_attn::ffi;

namespace {

template <auto run>
xla_ffi::Error handle(xla_ffi::RemainingArgs operands, xla_ffi::RemainingRets results,
                      xla_ffi::Dictionary attributes) {
  return report_errors([&] {
    sim::DeviceCall call;
    for (size_t i = 0; i < operands.size(); ++i) {
      const xla_ffi::AnyBuffer buffer = *operands.get<xla_ffi::AnyBuffer>(i);
      call.add_input("operand " + std::to_string(i), buffer.untyped_data(), buffer.size_bytes());
    }
    for (size_t i = 0; i < results.size(); ++i) {
      const xla_ffi::AnyBuffer buffer = **results.get<xla_ffi::AnyBuffer>(i);
      call.add_output("result " + std::to_string(i), buffer.untyped_data(), buffer.size_bytes());
    }
    run({operands, results, attributes}, nullptr, 0);
  });
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(simulated_forward, handle<cuda_forward>, bind_call());
XLA_FFI_DEFINE_HANDLER_SYMBOL(simulated_backward, handle<cuda_backward>, bind_call());
XLA_FFI_DEFINE_HANDLER_SYMBOL(simulated_tangent, handle<cuda_tangent>, bind_call());
XLA_FFI_DEFINE_HANDLER_SYMBOL(simulated_append, handle<cuda_append>, bind_call());
XLA_FFI_DEFINE_HANDLER_SYMBOL(simulated_adaln_swiglu, handle<cuda_adaln_swiglu>, bind_call());
XLA_FFI_DEFINE_HANDLER_SYMBOL(simulated_exp2_probe, handle<cuda_exp2_probe>, bind_call());

extern "C" void configure(uint32_t seed, bool copies_land_late, int multiprocessors,
                          int compute_capability, bool truncates_sums) {
  const std::lock_guard lock(sim::device.mutex);
  sim::device.settings = {seed, copies_land_late, multiprocessors, compute_capability,
                          truncates_sums};
  sim::device.launches = 0;
}

// `compile` gives a FunctionObject and its kernel's storage, or null.
extern "C" void use_compiler(void* (*compile)(const char* source, int* storage_bytes)) {
  cuda::use_compiler([compile](const std::string& source, int) {
    int storage_bytes;
    void* const function = compile(source.c_str(), &storage_bytes);
    if (!function) throw std::runtime_error("a kernel did not compile for the simulator");
    return cuda::Image{
        {reinterpret_cast<const char*>(&function), sizeof function}, "", storage_bytes};
  });
}

extern "C" int launches() {
  const std::lock_guard lock(sim::device.mutex);
  return sim::device.launches;
}

// One in each line.
extern "C" const char* kernels() {
  static std::string names;
  names.clear();
  for (const std::string& name : cuda::kernel_names()) names += name + "\n";
  return names.c_str();
}

extern "C" const char* take_launches() {
  static std::string json;
  const std::lock_guard lock(sim::device.mutex);
  return (json = sim::take_launches()).c_str();
}

#pragma GCC visibility pop
