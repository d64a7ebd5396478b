// Loads and stores. The kernels are compiled with GCC's address instrumentation and without its
// run-time library, so that the hooks at the end see every access through a plain pointer too.
#include "machine/memory.h"

#include <cstring>
#include <utility>

#include "cuda/device/ptx/math.h"
#include "cuda/device/ptx/memory.h"
#include "machine/device.h"

// The linker's bounds of this library, which holds the kernels' constants.
extern "C" [[gnu::visibility("hidden")]] const char __ehdr_start[], _end[];

namespace jax_attn::sim {
namespace {

int64_t distance(const void* from, const void* to) {
  return reinterpret_cast<intptr_t>(to) - reinterpret_cast<intptr_t>(from);
}

bool lies_in(const void* address, size_t bytes, const void* start, size_t size) {
  const int64_t offset = distance(start, address);
  return offset >= 0 && offset + bytes <= size;
}

bool is_shared(const void* address) {
  const auto& shared = this_block().shared;
  return lies_in(address, 1, shared.data(), shared.size());
}

void check_access(const void* address, size_t bytes, bool is_write) {
  const char* const what = is_write ? "a write" : "a read";
  if (is_shared(address)) {
    touch_shared(what, shared_offset(what, ptx::shared_address(address), bytes, 1), bytes,
                 is_write);
  } else if (is_write || !(lies_in(address, bytes, running.params, running.params_bytes) ||
                           lies_in(address, bytes, __ehdr_start, distance(__ehdr_start, _end)))) {
    check_global(what, address, bytes, is_write);
  }
}

inline void check_plain_access(const void* address, size_t bytes, bool is_write) {
  if (running.thread && !running.thread->fiber->owns(address))
    check_access(address, bytes, is_write);
}

template <class Vector>
void add_vector(Vector* address, Vector value) {
  constexpr int kCount = sizeof(Vector) / sizeof(float);
  check_instruction(Space::kGlobal, address, sizeof(Vector), true);
  float terms[kCount];
  std::memcpy(terms, &value, sizeof value);
  for (int i = 0; i < kCount; ++i) reinterpret_cast<float*>(address)[i] += finished(terms[i]);
}

// Where a lane's register of an 8 x 8 matrix lies: row lane / 4, columns 2 * (lane % 4) and the
// next.
struct MatrixElement {
  int row;
  int column;
};

MatrixElement element_of(int lane, int half) { return {lane / 4, 2 * (lane % 4) + half}; }

constexpr int kMatrixRows = 8;
constexpr int kMatrices = 4;

// Posts this lane's row address, then its registers. Lane l addresses row l % 8 of matrix l / 8.
auto& post_row(const char* instruction, uint32_t address, bool is_write) {
  const uint32_t offset = shared_offset(instruction, address, kChunkBytes, kChunkBytes);
  touch_shared(instruction, offset, kChunkBytes, is_write);
  auto& slots = collective_slots();
  slots[this_thread().lane()][kMatrices] = offset;
  return slots;
}

uint16_t* row_of(const CollectiveSlots& slots, int matrix, int row) {
  std::byte* const shared = this_block().shared.data();
  return reinterpret_cast<uint16_t*>(shared + slots[matrix * kMatrixRows + row][kMatrices]);
}

}  // namespace

void DeviceCall::add_input(const std::string& name, const void* data, size_t bytes) {
  device.allocations.push_back(
      {name, static_cast<std::byte*>(const_cast<void*>(data)), bytes, false});
}

void DeviceCall::add_output(const std::string& name, void* data, size_t bytes) {
  const auto is_same = [&](const Allocation& input) { return input.data == data; };
  if (std::ranges::none_of(device.allocations, is_same)) std::memset(data, kNanByte, bytes);
  device.allocations.push_back({name, static_cast<std::byte*>(data), bytes, true});
}

void check_global(const char* what, const void* address, size_t bytes, bool is_write) {
  const Allocation* nearest = nullptr;
  const auto gap = [&](const Allocation& allocation) {
    const int64_t offset = distance(allocation.data, address);
    return std::max<int64_t>(-offset, offset + bytes - allocation.bytes);
  };
  for (const Allocation& allocation : device.allocations) {
    if (gap(allocation) <= 0 && (allocation.writable || !is_write)) return;
    if (!nearest || gap(allocation) < gap(*nearest)) nearest = &allocation;
  }
  if (!nearest) fail(what, " is out of bounds; the call has no buffers");
  fail(what, " of ", bytes, " bytes is out of bounds, at byte ", distance(nearest->data, address),
       " of ", nearest->name, ", which has ", nearest->bytes,
       nearest->writable ? "" : " and is read-only");
}

void touch_shared(const char* what, uint32_t offset, uint32_t bytes, bool is_write) {
  const Thread& thread = this_thread();
  const Access access{what, this_warp().clock, this_warp().now(), !is_write};
  if (!is_write) return this_block().races.read(access, offset, bytes);
  this_block().races.write(
      access, offset, bytes,
      {.thread = int16_t(thread.index), .fences_before = uint32_t(thread.proxy_fences.size())});
}

const void* read_asynchronously(Block& block, const Access& access, uint32_t offset) {
  block.races.read(access, offset, kChunkBytes);
  if (const Provenance& write = block.races.provenance(offset); write.thread != write.kNoThread) {
    const Thread& writer = block.thread(write.thread);
    if (writer.proxy_fences.size() <= write.fences_before ||
        !access.clock.knows({writer.warp->agent, writer.proxy_fences[write.fences_before]})) {
      fail(access.what, " reads shared byte ", offset, ", which warp ", writer.warp->index,
           " stored without a proxy fence");
    }
  }
  return block.shared.data() + offset;
}

void* shared_storage(size_t bytes) {
  shared_offset("the kernel's storage", this_block().window(), bytes, 1);
  return this_block().shared.data();
}

void store_shared(uint32_t address, const void* data, size_t bytes) {
  const uint32_t offset = shared_offset("a write", address, bytes, bytes);
  touch_shared("a write", offset, bytes, true);
  std::memcpy(this_block().shared.data() + offset, data, bytes);
}

void check_instruction(Space space, const void* address, size_t bytes, bool is_write) {
  if (reinterpret_cast<uintptr_t>(address) % bytes != 0) {
    fail("an access of ", bytes, " bytes is misaligned");
  }
  const char* const what = is_write ? "a write" : "a read";
  if (space == Space::kGlobal) return check_global(what, address, bytes, is_write);
  touch_shared(what, shared_offset(what, ptx::shared_address(address), bytes, 1), bytes, is_write);
}

}  // namespace jax_attn::sim

namespace jax_attn::ptx {

using namespace sim;

uint32_t shared_address(const void* pointer) {
  const int64_t offset = distance(this_block().shared.data(), pointer);
  if (std::abs(offset) > 2 * kMaxSharedBytes) fail("a pointer is taken as shared, and is not");
  return this_block().window() + offset;
}

int fetch_add(int* address, int value) {
  check_instruction(Space::kGlobal, address, sizeof value, true);
  return std::exchange(*address, *address + value);
}

// Atomics do not race with one another, so they count as reads.
bool claim_shared(float** slot, float* value) {
  check_instruction(Space::kShared, slot, sizeof value, false);
  return (*slot = *slot ? *slot : value) == value;
}

void add_shared(float* address, float value) {
  check_instruction(Space::kShared, address, sizeof value, false);
  *address += value;
}

void reduce_add(float2* address, float2 value) { add_vector(address, value); }
void reduce_add(float4* address, float4 value) { add_vector(address, value); }
void reduce_add_widest(float* address, const float* values) { add_vector(address, *values); }

void load_matrices(uint32_t (&pairs)[4], uint32_t address) {
  auto& slots = post_row("ldmatrix", address, false);
  converge("ldmatrix", [&] {
    for (int lane = 0; lane < kLanes; ++lane) {
      const auto [row, column] = element_of(lane, 0);
      for (int matrix = 0; matrix < kMatrices; ++matrix) {
        std::memcpy(&slots[lane][matrix], row_of(slots, matrix, row) + column, sizeof(uint32_t));
      }
    }
  });
  std::copy_n(slots[this_thread().lane()], kMatrices, pairs);
}

void load_matrices_transposed(uint32_t (&pairs)[4], uint32_t address) {
  auto& slots = post_row("ldmatrix.trans", address, false);
  converge("ldmatrix.trans", [&] {
    for (int lane = 0; lane < kLanes; ++lane) {
      const auto [row, column] = element_of(lane, 0);
      for (int matrix = 0; matrix < kMatrices; ++matrix) {
        slots[lane][matrix] =
            row_of(slots, matrix, column)[row] | row_of(slots, matrix, column + 1)[row] << 16;
      }
    }
  });
  std::copy_n(slots[this_thread().lane()], kMatrices, pairs);
}

void load_shared_words(uint32_t (&words)[4], uint32_t address) {
  const uint32_t offset = shared_offset("a read", address, sizeof words, sizeof words);
  touch_shared("a read", offset, sizeof words, false);
  std::memcpy(words, this_block().shared.data() + offset, sizeof words);
}

void store_matrices_transposed(uint32_t address, const uint32_t (&pairs)[4]) {
  auto& slots = post_row("stmatrix", address, true);
  std::copy_n(pairs, kMatrices, slots[this_thread().lane()]);
  converge("stmatrix", [&] {
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int i = 0; i < 2 * kMatrices; ++i) {
        const auto [row, column] = element_of(lane, i % 2);
        row_of(slots, i / 2, column)[row] = slots[lane][i / 2] >> 16 * (i % 2);
      }
    }
  });
}

void fence_async_proxy() {
  this_thread().proxy_fences.push_back(this_warp().now().epoch);
  this_warp().fenced = this_warp().clock;
}

}  // namespace jax_attn::ptx

#define JAX_ATTN_DEFINE_HOOKS(SUFFIX, BYTES, ...)                                \
  extern "C" void __asan_load##SUFFIX##_noabort(void* address, ##__VA_ARGS__) {  \
    jax_attn::sim::check_plain_access(address, BYTES, false);                    \
  }                                                                              \
  extern "C" void __asan_store##SUFFIX##_noabort(void* address, ##__VA_ARGS__) { \
    jax_attn::sim::check_plain_access(address, BYTES, true);                     \
  }

JAX_ATTN_DEFINE_HOOKS(1, 1)
JAX_ATTN_DEFINE_HOOKS(2, 2)
JAX_ATTN_DEFINE_HOOKS(4, 4)
JAX_ATTN_DEFINE_HOOKS(8, 8)
JAX_ATTN_DEFINE_HOOKS(16, 16)
JAX_ATTN_DEFINE_HOOKS(N, bytes, size_t bytes)

extern "C" void __asan_handle_no_return() {}
extern "C" void __asan_before_dynamic_init(const char*) {}
extern "C" void __asan_after_dynamic_init() {}
