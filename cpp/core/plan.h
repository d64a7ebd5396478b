// What a back end does with a call on one device: its kernel and workspace, or why it has none.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace jax_attn {

struct Plan {
  const char* kernel = nullptr;
  int64_t workspace_bytes = 0;
  std::string refusal = {};  // if there is no kernel

  static Plan refused(std::string reason) { return {.refusal = std::move(reason)}; }

  // For a handler. Python has asked the same while lowering, but perhaps for another machine.
  void require_kernel() const {
    if (kernel) return;
    throw std::invalid_argument(
        refusal + "; lower the program on this device, or with implementation=\"xla\"");
  }
};

}  // namespace jax_attn
