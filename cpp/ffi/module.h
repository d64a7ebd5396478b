// What every extension module tells Python.
#pragma once

#include <nanobind/nanobind.h>

#include <initializer_list>
#include <utility>

#include "xla/ffi/api/c_api.h"

namespace jax_attn::ffi {

using Targets = std::initializer_list<std::pair<const char*, XLA_FFI_Handler*>>;

inline constexpr const char* kForwardTarget = "jax_attn_forward_v1";
inline constexpr const char* kBackwardTarget = "jax_attn_backward_v1";
inline constexpr const char* kTangentTarget = "jax_attn_tangent_v1";
inline constexpr const char* kAppendTarget = "jax_attn_append_v1";
inline constexpr const char* kSwigluTarget = "jax_attn_adaln_swiglu_v1";

inline void describe_module(nanobind::module_& module, Targets handlers) {
  nanobind::dict targets;
  for (const auto& [name, handler] : handlers) {
    targets[name] = nanobind::capsule(reinterpret_cast<void*>(handler));
  }
  module.attr("targets") = targets;
  module.attr("built_against_jaxlib") = JAX_ATTN_JAXLIB_VERSION;
}

}  // namespace jax_attn::ffi
