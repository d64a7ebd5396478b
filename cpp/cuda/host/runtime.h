// The few CUDA runtime and driver calls behind a Stream. Every failure is thrown.
#pragma once

#include "cuda/host/context.h"

#include <cuda_runtime.h>
#include <cstdint>

namespace jax_attn::cuda {

// Throws an error that names `action` and CUDA's cause, unless `status` is success.
void check(cudaError_t status, const char* action);

Device describe_device(int ordinal);

class DeviceStream final : public Stream {
 public:
  explicit DeviceStream(cudaStream_t stream) : stream_(stream) {}

  void launch(const std::type_info& kernel, Grid grid, const void* params) override;
  void fill_with_zeros(void* data, int64_t bytes) override;
  TensorMap encode(const TensorBoxes& boxes) override;

 private:
  cudaStream_t stream_;
};

// What a block may have without asking, and the most that it may ask for on the current device.
inline constexpr int kDefaultSharedBytes = 48 * 1024;
int block_shared_bytes();

struct Launch {
  int blocks;
  int threads;
  int shared_bytes = 0;
  bool starts_early = false;  // since Hopper; see ptx::wait_for_previous_kernel
  int cluster_blocks = 1;
};

// Not so for code that the driver translates from that of an earlier GPU.
template <class Params>
bool was_compiled_for_hopper_or_later(void (*kernel)(Params)) {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel), "querying a kernel");
  return attributes.ptxVersion >= 90;
}

template <class Params>
void launch(const char* name, void (*kernel)(Params), Launch shape, cudaStream_t stream,
            const Params& params) {
  // The limit belongs to the kernel, and another thread may be about to launch that with more. So
  // it only ever gets the one value that suits every launch.
  if (shape.shared_bytes > kDefaultSharedBytes) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               block_shared_bytes()),
          name);
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(shape.blocks);
  config.blockDim = dim3(shape.threads);
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = stream;
  cudaLaunchAttribute attributes[2]{};
  config.attrs = attributes;
  if (shape.starts_early) {
    cudaLaunchAttribute& early_start = attributes[config.numAttrs++];
    early_start.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early_start.val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster_blocks > 1) {
    cudaLaunchAttribute& cluster = attributes[config.numAttrs++];
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {static_cast<unsigned>(shape.cluster_blocks), 1, 1};
  }
  check(cudaLaunchKernelEx(&config, kernel, params), name);
}

}  // namespace jax_attn::cuda
