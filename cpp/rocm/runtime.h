// The few HIP calls that the launchers make. Every failure is thrown.
//
// They are looked up in the runtime that JAX's plugin has loaded. So the module builds without
// ROCm, loads without it, and can never bring a second runtime into the process.
#pragma once

#include <cstdint>
#include <string>

#include "rocm/context.h"

namespace jax_attn::rocm {

using HipStream = struct ihipStream_t*;

Device describe_device(int ordinal);

// The build embeds these, one for each CodeObject.
struct CodeImage {
  const unsigned char* data;
  size_t bytes;
};

extern const CodeImage forward_image, backward_image, decoding_image, passes_image;

// A code object is loaded at its first use on a device.
class DeviceStream final : public Stream {
 public:
  DeviceStream(int ordinal, HipStream stream) : ordinal_(ordinal), stream_(stream) {}

  void launch(CodeObject code, const std::string& kernel, Grid grid, void* params,
              size_t bytes) override;

 private:
  int ordinal_;
  HipStream stream_;
};

}  // namespace jax_attn::rocm
