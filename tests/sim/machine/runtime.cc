// The runtime calls that the launchers make.
#include <cuda.h>
#include <cuda_runtime.h>

#include <cstring>
#include <map>

#include "machine/device.h"
#include "machine/recording.h"
#include "machine/scheduler.h"
#include "machine/state.h"

using namespace jax_attn::sim;

namespace {

std::string last_report;

// For each kernel whose limit was set, on each kind of GPU.
std::map<std::pair<void (*)(), int>, size_t> allowed_shared_bytes;
constexpr size_t kDefaultSharedBytes = 48 * 1024;

int block_shared_bytes() {
  const int capability = device.settings.compute_capability;
  return capability >= 90 && capability <= 103 ? kMaxSharedBytes
                                               : (capability == 80 ? 163 : 99) * 1024;
}

cudaError_t failure(cudaError_t status, const std::string& report) {
  last_report = report;
  return status;
}

}  // namespace

const char* cudaGetErrorName(cudaError_t status) {
  return status == cudaErrorInvalidValue ? "cudaErrorInvalidValue" : "cudaErrorLaunchFailure";
}

const char* cudaGetErrorString(cudaError_t) { return last_report.c_str(); }

cudaError_t cudaGetDevice(int* ordinal) {
  *ordinal = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  const Settings& settings = device.settings;
  const std::map<cudaDeviceAttr, int> attributes{
      {cudaDevAttrComputeCapabilityMajor, settings.compute_capability / 10},
      {cudaDevAttrComputeCapabilityMinor, settings.compute_capability % 10},
      {cudaDevAttrMultiProcessorCount, settings.multiprocessors},
      {cudaDevAttrL2CacheSize, settings.l2_bytes},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, block_shared_bytes()}};
  *value = attributes.at(which);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t) {
  const auto* const first = static_cast<std::byte*>(data);
  for (const Allocation& allocation : device.allocations) {
    if (allocation.writable && allocation.data <= first &&
        first + bytes <= allocation.data + allocation.bytes) {
      std::memset(data, value, bytes);
      return cudaSuccess;
    }
  }
  return failure(cudaErrorInvalidValue, text("a memset of ", bytes, " bytes is out of bounds"));
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             cudaGetDriverEntryPointFlags,
                                             cudaDriverEntryPointQueryResult* found) {
  const bool known = std::string_view(name) == "cuTensorMapEncodeTiled";
  *function = known ? reinterpret_cast<void*>(cuTensorMapEncodeTiled) : nullptr;
  *found = known ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

namespace jax_attn::sim {

int compute_capability() { return device.settings.compute_capability; }

uint32_t next_cycle() {
  static uint32_t cycle = 0;
  return ++cycle;
}

cudaError_t allow_shared_bytes(void (*kernel)(), int bytes) {
  if (bytes < 0 || bytes > block_shared_bytes()) {
    return failure(cudaErrorInvalidValue, text("no block has ", bytes, " bytes of shared memory"));
  }
  // On a GPU that is a race: it can fall between another thread's setting and its launch.
  if (allowed_shared_bytes.try_emplace({kernel, compute_capability()}, bytes).first->second !=
      size_t(bytes)) {
    return failure(cudaErrorInvalidValue,
                   "launches of one kernel set different shared-memory limits");
  }
  return cudaSuccess;
}

cudaError_t launch(const cudaLaunchConfig_t& config, const KernelCall& call) {
  constexpr size_t kMaxParamsBytes = 32764;
  const unsigned threads = config.blockDim.x, blocks = config.gridDim.x;
  if (blocks == 0 || blocks > INT32_MAX || threads == 0 || threads % kLanes != 0 ||
      threads > kMaxWarps * kLanes) {
    return failure(cudaErrorInvalidValue,
                   text(blocks, " blocks of ", threads, " threads are invalid or not modelled"));
  }
  const int cluster = cluster_blocks(config);
  if (cluster < 1 || cluster > kMaxClusterBlocks || blocks % cluster != 0) {
    return failure(cudaErrorInvalidValue, text(blocks, " blocks in clusters of ", cluster,
                                               " are invalid or not modelled"));
  }
  const auto allowed = allowed_shared_bytes.find({call.kernel, compute_capability()});
  if (config.dynamicSmemBytes >
      (allowed == allowed_shared_bytes.end() ? kDefaultSharedBytes : allowed->second)) {
    return failure(cudaErrorInvalidValue, "the launch has more shared memory than was allowed");
  }
  if (call.params_bytes > kMaxParamsBytes) {
    return failure(cudaErrorInvalidValue, "the parameters are too large");
  }
  ++device.launches;
  record_launch(config, call);
  const std::optional<std::string> report = run_grid(config, call);
  return report ? failure(cudaErrorLaunchFailure, *report) : cudaSuccess;
}

}  // namespace jax_attn::sim
