#include "cuda/host/runtime.h"
#include "cuda/host/registry.h"

#include <cuda.h>
#include <bit>
#include <stdexcept>
#include <string>

namespace jax_attn::cuda {
namespace {

constexpr cuuint64_t kElementBytes = 2;
constexpr int kSwizzleColumns = 128 / kElementBytes;

int attribute(cudaDeviceAttr which, int ordinal) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, ordinal), "querying the device");
  return value;
}

int current_device() {
  int ordinal = 0;
  check(cudaGetDevice(&ordinal), "querying the device");
  return ordinal;
}

// Looked up at run time, so that the module loads on a machine without the driver's library.
decltype(&cuTensorMapEncodeTiled) find_tensor_map_encoder() {
  constexpr unsigned kFirstVersionWithTma = 12000;
  void* function = nullptr;
  cudaDriverEntryPointQueryResult found;
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, kFirstVersionWithTma,
                                         cudaEnableDefault, &found),
        "looking up cuTensorMapEncodeTiled");
  if (found != cudaDriverEntryPointSuccess) {
    throw std::runtime_error("the NVIDIA driver lacks cuTensorMapEncodeTiled");
  }
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string(action) + ": " + cudaGetErrorName(status) + ", " +
                           cudaGetErrorString(status));
}

Device describe_device(int ordinal) {
  static const Build build = Build::parse(JAX_ATTN_ARCHITECTURES);
  return {.compute_capability = 10 * attribute(cudaDevAttrComputeCapabilityMajor, ordinal) +
                                attribute(cudaDevAttrComputeCapabilityMinor, ordinal),
          .multiprocessors = attribute(cudaDevAttrMultiProcessorCount, ordinal),
          .l2_bytes = attribute(cudaDevAttrL2CacheSize, ordinal),
          .block_shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, ordinal),
          .build = &build};
}

int block_shared_bytes() {
  return attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, current_device());
}

namespace {

// On Blackwell, the driver can set a bit that is wrong for an array under 128 KiB whose map
// overlaps itself, as that of packed sequences does, and loads then fault now and again. NVIDIA's
// cure is to clear it.
void mend_for_small_array(CUtensorMap& map, int64_t array_bytes) {
  constexpr int64_t kLargeArrayBytes = 128 * 1024;
  constexpr uint64_t kLargeArrayBit = uint64_t{1} << 21;  // of the second word
  const int major = attribute(cudaDevAttrComputeCapabilityMajor, current_device());
  if (array_bytes < kLargeArrayBytes && 10 <= major && major <= 12)
    map.opaque[1] &= ~kLargeArrayBit;
}

}  // namespace

TensorMap DeviceStream::encode(const TensorBoxes& boxes) {
  const auto& [data, layout, rows, packed, is_swizzled] = boxes;
  static const auto encode_tiled = find_tensor_map_encoder();
  constexpr int kRank = 4;

  const int64_t origins = int64_t{layout.batch} * (packed ? layout.length : 1);
  if (origins > INT32_MAX) {
    throw std::invalid_argument("a batch of packed sequences may have at most 2^31 tokens");
  }
  const cuuint64_t sizes[kRank] = {cuuint64_t(layout.head_size), cuuint64_t(layout.heads),
                                   cuuint64_t(layout.length), cuuint64_t(origins)};
  const cuuint64_t strides[kRank - 1] = {kElementBytes * layout.offset(0, 0, 1),
                                         kElementBytes * layout.offset(0, 1, 0),
                                         kElementBytes * layout.offset(!packed, packed, 0)};
  const cuuint32_t box[kRank] = {kSwizzleColumns, 1, cuuint32_t(rows), 1};
  const cuuint32_t element_strides[kRank] = {1, 1, 1, 1};

  CUtensorMap map;
  const CUresult status =
      encode_tiled(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, kRank, const_cast<void*>(data), sizes,
                   strides, box, element_strides, CU_TENSOR_MAP_INTERLEAVE_NONE,
                   is_swizzled ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
                   CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("cuTensorMapEncodeTiled failed with driver error " +
                             std::to_string(status) +
                             "; TMA needs every head to start on a 16-byte boundary");
  }
  mend_for_small_array(map, layout.size() * kElementBytes);
  return std::bit_cast<TensorMap>(map);
}

void DeviceStream::fill_with_zeros(void* data, int64_t bytes) {
  check(cudaMemsetAsync(data, 0, bytes, stream_), "clearing the workspace");
}

void DeviceStream::launch(const std::type_info& kernel, Grid grid, const void* params) {
  const CompiledKernel& compiled = find_kernel(kernel);
  compiled.launch(compiled.name.c_str(), grid, stream_, params);
}

}  // namespace jax_attn::cuda
