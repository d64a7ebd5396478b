// A Stream on a real GPU. Every failure is thrown.
#pragma once

#include <cstdint>

#include "cuda/host/context.h"
#include "cuda/host/images.h"

namespace jax_attn::cuda {

Device describe_device(int ordinal);

class DeviceStream final : public Stream {
 public:
  // Only with a `problem` can it launch the kernels that are compiled for one.
  DeviceStream(StreamHandle stream, int ordinal, const Problem* problem = nullptr)
      : stream_(stream), ordinal_(ordinal), device_(describe_device(ordinal)), problem_(problem) {}

  const Device& device() const { return device_; }
  const LoadedKernel& load(const std::type_info& kernel) const;

  void launch(const LoadedKernel& kernel, Grid grid, const void* params);
  void launch(const std::type_info& kernel, Grid grid, const void* params) override;
  void fill_with_zeros(void* data, int64_t bytes) override;
  TensorMap encode(const TensorBoxes& boxes) override;

 private:
  StreamHandle stream_;
  int ordinal_;
  Device device_;
  const Problem* problem_;
};

}  // namespace jax_attn::cuda
