#include <stdexcept>

#include "cuda/host/compiled.h"
#include "cuda/host/runtime.h"
#include "cuda/host/source.h"

namespace jax_attn::cuda {

namespace {

constexpr int kDefaultSharedBytes = 48 * 1024;  // what a block may have without asking
constexpr uint64_t kElementBytes = 2;
constexpr int kSwizzleColumns = 128 / kElementBytes;

// On Blackwell, the driver can set a bit that is wrong for an array under 128 KiB whose map
// overlaps itself, as that of packed sequences does, and loads then fault now and again. NVIDIA's
// cure is to clear it.
void mend_for_small_array(TensorMap& map, int64_t array_bytes, const Device& device) {
  constexpr int64_t kLargeArrayBytes = 128 * 1024;
  constexpr uint64_t kLargeArrayBit = uint64_t{1} << 21;  // of the second word
  const int major = device.compute_capability / 10;
  if (array_bytes < kLargeArrayBytes && 10 <= major && major <= 12)
    map.opaque[1] &= ~kLargeArrayBit;
}

}  // namespace

Device describe_device(int ordinal) {
  using enum DeviceAttribute;
  static const Build build = Build::parse(JAX_ATTN_ARCHITECTURES);
  int handle;
  check(driver().get_device(&handle, ordinal), "finding the GPU");
  const auto attribute = [&](DeviceAttribute which) {
    int value;
    check(driver().get_device_attribute(&value, which, handle), "querying the GPU");
    return value;
  };
  return {.compute_capability = 10 * attribute(kMajor) + attribute(kMinor),
          .multiprocessors = attribute(kMultiprocessors),
          .l2_bytes = attribute(kL2Bytes),
          .block_shared_bytes = attribute(kBlockSharedBytes),
          .build = &build};
}

const LoadedKernel& DeviceStream::load(const std::type_info& kernel) const {
  const int capability = device_.compute_capability;
  return is_per_call(kernel) ? load_compiled(kernel, *problem_, ordinal_, capability)
                             : load_kernel(kernel, ordinal_, capability);
}

void DeviceStream::launch(const std::type_info& kernel, Grid grid, const void* params) {
  launch(load(kernel), grid, params);
}

void DeviceStream::launch(const LoadedKernel& kernel, Grid grid, const void* params) {
  const unsigned shared_bytes = grid.storages * kernel.storage_bytes;
  // The limit belongs to the kernel, and another thread may be about to launch that with more. So
  // it only ever gets the one value that suits every launch.
  if (shared_bytes > kDefaultSharedBytes) {
    check(
        driver().set_function_attribute(kernel.function, FunctionAttribute::kMaxDynamicSharedBytes,
                                        device_.block_shared_bytes),
        kernel.name);
  }
  LaunchAttribute attributes[2];
  unsigned count = 0;
  // Code for an earlier GPU lacks the wait; see ptx::wait_for_previous_kernel.
  if (grid.starts_early && kernel.architecture >= kSm90)
    attributes[count++] = {LaunchAttribute::kStartsEarly, {1}};
  if (grid.cluster_blocks > 1)
    attributes[count++] = {LaunchAttribute::kClusterSize, {unsigned(grid.cluster_blocks), 1, 1}};
  const LaunchConfig config{.blocks = {unsigned(grid.blocks), 1, 1},
                            .threads = {unsigned(grid.threads), 1, 1},
                            .shared_bytes = shared_bytes,
                            .stream = stream_,
                            .attributes = attributes,
                            .attribute_count = count};
  check(driver().launch(&config, kernel.function, &params, nullptr), kernel.name);
}

void DeviceStream::fill_with_zeros(void* data, int64_t bytes) {
  check(driver().fill(data, 0, bytes, stream_), "clearing the workspace");
}

TensorMap DeviceStream::encode(const TensorBoxes& boxes) {
  const auto& [data, layout, rows, packed, is_swizzled] = boxes;
  constexpr int kRank = 4;

  const int64_t origins = int64_t{layout.batch} * (packed ? layout.length : 1);
  if (origins > INT32_MAX) {
    throw std::invalid_argument("a batch of packed sequences may have at most 2^31 tokens");
  }
  const uint64_t sizes[kRank] = {uint64_t(layout.head_size), uint64_t(layout.heads),
                                 uint64_t(layout.length), uint64_t(origins)};
  const uint64_t strides[kRank - 1] = {kElementBytes * layout.offset(0, 0, 1),
                                       kElementBytes * layout.offset(0, 1, 0),
                                       kElementBytes * layout.offset(!packed, packed, 0)};
  const uint32_t box[kRank] = {kSwizzleColumns, 1, uint32_t(rows), 1};
  const uint32_t element_strides[kRank] = {1, 1, 1, 1};

  TensorMap map;
  check(driver().encode_tensor_map(&map, MapElement::k16Bits, kRank, data, sizes, strides, box,
                                   element_strides, MapInterleave::kNone,
                                   is_swizzled ? MapSwizzle::k128Bytes : MapSwizzle::kNone,
                                   MapL2Promotion::k128Bytes, MapFill::kZeros),
        "describing an array to TMA, which needs every head to start on a 16-byte boundary");
  mend_for_small_array(map, layout.size() * kElementBytes, device_);
  return map;
}

}  // namespace jax_attn::cuda
