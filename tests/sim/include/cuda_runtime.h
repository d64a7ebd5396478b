// Stands in for the CUDA runtime. A launch runs to its end before it returns, and what the
// simulator finds wrong comes back as that launch's error.
#pragma once

#include <cstddef>

#include "vector_types.h"

using cudaStream_t = struct SimulatedStream*;

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue, cudaErrorLaunchFailure };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum cudaDriverEntryPointQueryResult {
  cudaDriverEntryPointSuccess,
  cudaDriverEntryPointSymbolNotFound
};
enum cudaGetDriverEntryPointFlags { cudaEnableDefault };
enum cudaDeviceAttr {
  cudaDevAttrComputeCapabilityMajor,
  cudaDevAttrComputeCapabilityMinor,
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrL2CacheSize,
  cudaDevAttrMaxSharedMemoryPerBlockOptin,
};

struct cudaFuncAttributes {
  int ptxVersion;
};

enum cudaLaunchAttributeID {
  cudaLaunchAttributeClusterDimension,
  cudaLaunchAttributeProgrammaticStreamSerialization
};

struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  struct {
    int programmaticStreamSerializationAllowed;
    struct {
      unsigned x, y, z;
    } clusterDim;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 gridDim;
  dim3 blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

const char* cudaGetErrorName(cudaError_t status);
const char* cudaGetErrorString(cudaError_t status);
cudaError_t cudaGetDevice(int* ordinal);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int ordinal);
cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t);
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                             cudaGetDriverEntryPointFlags,
                                             cudaDriverEntryPointQueryResult* found);

namespace jax_attn::sim {

// A kernel with its parameters, their type erased.
struct KernelCall {
  void (*kernel)();
  const void* params;
  size_t params_bytes;
  void (*invoke)(const KernelCall&);
};

int compute_capability();
cudaError_t allow_shared_bytes(void (*kernel)(), int bytes);
cudaError_t launch(const cudaLaunchConfig_t& config, const KernelCall& call);

}  // namespace jax_attn::sim

template <class Params>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Params), cudaFuncAttribute, int bytes) {
  return jax_attn::sim::allow_shared_bytes(reinterpret_cast<void (*)()>(kernel), bytes);
}

template <class Params>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, void (*)(Params)) {
  attributes->ptxVersion = jax_attn::sim::compute_capability();
  return cudaSuccess;
}

template <class Params>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Params),
                               const Params& params) {
  const auto invoke = [](const jax_attn::sim::KernelCall& call) {
    reinterpret_cast<void (*)(Params)>(call.kernel)(*static_cast<const Params*>(call.params));
  };
  return jax_attn::sim::launch(
      *config, {reinterpret_cast<void (*)()>(kernel), &params, sizeof params, invoke});
}
