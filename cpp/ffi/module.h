// What every extension module tells Python.
#pragma once

#include <nanobind/nanobind.h>

#include "xla/ffi/api/c_api.h"

namespace jax_attn::ffi {

inline void describe_module(nanobind::module_& module, XLA_FFI_Handler* forward,
                            XLA_FFI_Handler* backward) {
  nanobind::dict targets;
  targets["jax_attn_forward_v1"] = nanobind::capsule(reinterpret_cast<void*>(forward));
  targets["jax_attn_backward_v1"] = nanobind::capsule(reinterpret_cast<void*>(backward));
  module.attr("targets") = targets;
  module.attr("built_against_jaxlib") = JAX_ATTN_JAXLIB_VERSION;
}

}  // namespace jax_attn::ffi
