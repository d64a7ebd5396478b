// jax_attn._cpu: the CPU back end's FFI targets.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "cpu/append.h"
#include "cpu/dispatch.h"
#include "cpu/plan.h"
#include "ffi/append_call.h"
#include "ffi/call.h"
#include "ffi/module.h"

namespace jax_attn::ffi {
namespace {

template <auto decode, auto run>
xla_ffi::Error handle(xla_ffi::RemainingArgs operands, xla_ffi::RemainingRets results,
                      xla_ffi::Dictionary attributes, xla_ffi::ThreadPool pool) {
  return report_errors([&] {
    const auto decoded = decode({operands, results, attributes});
    cpu::plan(decoded.problem, decoded.buffers).require_kernel();
    run(decoded.problem, decoded.buffers,
        {.threads = static_cast<int>(pool.num_threads()),
         .schedule = [&](std::function<void()> task) { pool.Schedule(std::move(task)); }});
  });
}

xla_ffi::Error handle_append(xla_ffi::RemainingArgs operands, xla_ffi::RemainingRets results,
                             xla_ffi::Dictionary attributes) {
  return report_errors([&] { cpu::append(decode_append({operands, results, attributes}).call); });
}

XLA_FFI_DEFINE_HANDLER(kAppend, handle_append, bind_call());
XLA_FFI_DEFINE_HANDLER(kForward, (handle<decode_forward, cpu::forward>),
                       bind_call().Ctx<xla_ffi::ThreadPool>());
XLA_FFI_DEFINE_HANDLER(kBackward, (handle<decode_backward, cpu::backward>),
                       bind_call().Ctx<xla_ffi::ThreadPool>());
XLA_FFI_DEFINE_HANDLER(kTangent, (handle<decode_tangent, cpu::tangent>),
                       bind_call().Ctx<xla_ffi::ThreadPool>());

}  // namespace
}  // namespace jax_attn::ffi

NB_MODULE(_cpu, module) {
  using namespace jax_attn;
  ffi::describe_module(module, {{ffi::kForwardTarget, ffi::kForward},
                                {ffi::kBackwardTarget, ffi::kBackward},
                                {ffi::kTangentTarget, ffi::kTangent},
                                {ffi::kAppendTarget, ffi::kAppend}});
  module.def("instruction_sets", cpu::instruction_sets);
  module.def("use_instruction_set", cpu::use_instruction_set);
}
