// Tensor maps, and copies from global to shared memory.
#include "cuda/device/ptx/tma.h"

#include <array>
#include <cstring>

#include "cuda/device/ptx/cluster.h"
#include "machine/device.h"
#include "machine/mbarrier.h"
#include "machine/memory.h"
#include "machine/swizzle.h"
#include "machine/tma.h"

namespace jax_attn::sim {
namespace {

constexpr int kRank = 4;
constexpr int kElementBytes = 2;
constexpr uint64_t kEncoded = 0x70616d726f736e65;

// A model of the driver's fault on Blackwell: it judges the array's size by the map's extents.
constexpr uint64_t kLargeArray = 1 << 21;
constexpr size_t kLargeArrayBytes = 128 * 1024;

struct DecodedMap {
  uint64_t mark;
  uint64_t flags;
  const std::byte* data;
  int64_t sizes[kRank];
  int64_t strides[kRank];  // in bytes
  int32_t box[kRank];
  bool is_swizzled;
};
static_assert(sizeof(DecodedMap) <= sizeof(TensorMap));

using Coordinates = std::array<int64_t, kRank>;

DecodedMap decode(const TensorMap& opaque) {
  DecodedMap map;
  std::memcpy(&map, &opaque, sizeof map);
  if (map.mark != kEncoded) fail("a tensor map was never encoded");
  for (const Allocation& array : device.allocations) {
    if (map.flags & kLargeArray && array.data == map.data && array.bytes < kLargeArrayBytes)
      fail("a tensor map takes ", array.name, " for a large array");
  }
  return map;
}

// Calls `visit(index of the row in the box, its first element, the first and the end of those in
// bounds)` for each row that has any.
template <class Visit>
void for_each_row_in_bounds(const DecodedMap& map, Coordinates corner, Visit visit) {
  const int64_t first = std::max<int64_t>(-corner[0], 0);
  const int64_t end = std::min<int64_t>(map.sizes[0] - corner[0], map.box[0]);
  for (int row = 0; first < end && row < map.box[1] * map.box[2] * map.box[3]; ++row) {
    int64_t offset = corner[0] * kElementBytes;
    bool inside = true;
    for (int axis = 1, rest = row; axis < kRank; rest /= map.box[axis++]) {
      const int64_t position = corner[axis] + rest % map.box[axis];
      inside &= 0 <= position && position < map.sizes[axis];
      offset += position * map.strides[axis];
    }
    if (inside) visit(row, map.data + offset, first, end);
  }
}

void copy_box(Block& block, uint32_t destination, const TensorMap& opaque, Coordinates corner,
              ptx::Mbarrier& barrier, Block* counter = nullptr) {
  const char* const what = "a tensor copy";
  const DecodedMap map = decode(opaque);
  const int64_t x = corner[0];
  const int bytes = kSwizzleSpan * map.box[1] * map.box[2] * map.box[3];
  const uint32_t offset =
      shared_offset(what, destination, bytes, map.is_swizzled ? kSwizzlePeriod : kSwizzleSpan);
  if (x * kElementBytes % kChunkBytes != 0) fail(what, " starts at the misaligned column ", x);
  for_each_row_in_bounds(map, corner, [&](int, const std::byte* row, int first, int end) {
    check_global(what, row + first * kElementBytes, (end - first) * kElementBytes, false);
  });

  std::byte* const target = block.shared.data() + offset;
  const auto write = [=] {
    std::memset(target, 0, bytes);
    for_each_row_in_bounds(map, corner, [&](int index, const std::byte* row, int first, int end) {
      for (int byte = first * kElementBytes; byte < end * kElementBytes; byte += kChunkBytes) {
        const uint32_t place = index * kSwizzleSpan + byte;
        std::memcpy(target + (map.is_swizzled ? swizzle(place) : place), row + byte,
                    std::min<int>(kChunkBytes, end * kElementBytes - byte));
      }
    });
  };
  start_copy(block, what, offset, bytes, map.is_swizzled * kSwizzleSpan, barrier, write, counter);
}

}  // namespace
}  // namespace jax_attn::sim

using namespace jax_attn::sim;

bool jax_attn::sim::encode_tensor_map(TensorMap& opaque, uint32_t rank, const void* data,
                                      const uint64_t* sizes, const uint64_t* strides,
                                      const uint32_t* box, const uint32_t* element_strides,
                                      bool is_swizzled) {
  if (rank != kRank) return false;
  DecodedMap map{kEncoded, 0,          static_cast<const std::byte*>(data), {}, {kElementBytes},
                 {},       is_swizzled};
  bool valid = reinterpret_cast<uintptr_t>(data) % kChunkBytes == 0 &&
               box[0] * kElementBytes == kSwizzleSpan;
  for (int axis = 0; axis < kRank; ++axis) {
    valid &= 0 < sizes[axis] && sizes[axis] <= uint64_t{1} << 32;
    valid &= 0 < box[axis] && box[axis] <= 256 && element_strides[axis] == 1;
    map.sizes[axis] = sizes[axis];
    map.box[axis] = box[axis];
    if (axis == 0) continue;
    valid &= strides[axis - 1] % kChunkBytes == 0 && strides[axis - 1] < uint64_t{1} << 40;
    map.strides[axis] = strides[axis - 1];
  }
  const double bytes = double(kElementBytes) * sizes[0] * sizes[1] * sizes[2] * sizes[3];
  if (device.settings.compute_capability >= 100 && bytes >= kLargeArrayBytes)
    map.flags = kLargeArray;
  std::memcpy(&opaque, &map, sizeof map);
  return valid;
}

namespace jax_attn::ptx {

void prefetch_tensor_map(const TensorMap& map) { decode(map); }
void tma_prefetch(const TensorMap& map, int, int, int, int) { decode(map); }

void tma_load(uint32_t destination, const TensorMap& map, int x, int y, int z, int w,
              Mbarrier& barrier) {
  copy_box(this_block(), destination, map, {x, y, z, w}, barrier);
}

void tma_load_for_pair(uint32_t destination, const TensorMap& map, int x, int y, int z, int w,
                       Mbarrier& barrier) {
  copy_box(this_block(), destination, map, {x, y, z, w}, barrier,
           &block_of_rank("a tensor copy", 0));
}

void tma_multicast(uint32_t destination, const TensorMap& map, int x, int y, int z, int w,
                   Mbarrier& barrier, uint16_t ranks) {
  for (int rank = 0; ranks >> rank; ++rank) {
    if (ranks >> rank & 1)
      copy_box(block_of_rank("a multicast", rank), destination, map, {x, y, z, w}, barrier);
  }
}

void bulk_load(uint32_t destination, const void* source, int bytes, Mbarrier& barrier) {
  const char* const what = "a bulk copy";
  if ((reinterpret_cast<uintptr_t>(source) | bytes) % kChunkBytes != 0)
    fail(what, " is misaligned");
  check_global(what, source, bytes, false);
  const uint32_t offset = shared_offset(what, destination, bytes, kChunkBytes);
  std::byte* const target = this_block().shared.data() + offset;
  start_copy(this_block(), what, offset, bytes, 0, barrier,
             [=] { std::memcpy(target, source, bytes); });
}

}  // namespace jax_attn::ptx
