// The few CUDA runtime and driver calls that the launchers make. Every failure is thrown.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <cstdint>

#include "core/problem.h"
#include "gpu/work_count.h"

namespace jax_attn::cuda {

// Throws an error that names `action` and CUDA's cause, unless `status` is success.
void check(cudaError_t status, const char* action);

struct Device {
  int compute_capability;  // 90 for 9.0
  int multiprocessors;
  int64_t l2_bytes;
  int block_shared_bytes;  // the most that a block may ask for

  static Device describe(int ordinal);

  // On one multiprocessor, as far as shared memory decides it.
  int resident_blocks(int shared_bytes) const {
    constexpr int kReservedBytes = 1024;
    return (block_shared_bytes + kReservedBytes) / (shared_bytes + kReservedBytes);
  }
};

// Describes a (batch, length, heads, head size) array of 16-bit elements to TMA. A box is `rows`
// positions by 64 columns of one head, and lands in shared memory with the 128-byte swizzle.
//
// Its last coordinate is the entry of the batch or, if `packed`, the row of the whole array at
// which a sequence begins. Either way the positions before a sequence load as zeros.
CUtensorMap make_tensor_map(const void* data, Layout layout, int rows, bool packed = false);

// The same for (batch, length) rows of 128 bytes, which land as they are.
CUtensorMap make_plain_tensor_map(const void* data, int batch, int length, int rows);

void fill_with_zeros(void* data, int64_t bytes, cudaStream_t stream);

// What a block may have without asking, and the most that it may ask for on the current device.
inline constexpr int kDefaultSharedBytes = 48 * 1024;
int block_shared_bytes();

struct Grid {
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
void launch(const char* name, void (*kernel)(Params), Grid grid, cudaStream_t stream,
            const Params& params) {
  // The limit belongs to the kernel, and another thread may be about to launch that with more. So
  // it only ever gets the one value that suits every launch.
  if (grid.shared_bytes > kDefaultSharedBytes) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               block_shared_bytes()),
          name);
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(grid.blocks);
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = stream;
  cudaLaunchAttribute attributes[2]{};
  config.attrs = attributes;
  if (grid.starts_early) {
    cudaLaunchAttribute& early_start = attributes[config.numAttrs++];
    early_start.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early_start.val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster_blocks > 1) {
    cudaLaunchAttribute& cluster = attributes[config.numAttrs++];
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {static_cast<unsigned>(grid.cluster_blocks), 1, 1};
  }
  check(cudaLaunchKernelEx(&config, kernel, params), name);
}

}  // namespace jax_attn::cuda
