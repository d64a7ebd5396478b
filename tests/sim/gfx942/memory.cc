// Loads and stores of global memory, each checked against the call's buffers.
#include <algorithm>

#include "gfx942/device.h"
#include "gfx942/lds.h"
#include "gfx942/numbers.h"
#include "gfx942/wave.h"

namespace jax_attn::interpreter {
namespace {

enum class Access { kLoad, kStore };

u32* checked(u64 address, int words, Access access) {
  const auto gap = [&](const Allocation& allocation) {
    const i64 offset = address - allocation.address;
    return std::max<i64>(-offset, offset + words * sizeof(u32) - allocation.bytes);
  };
  if (address % sizeof(u32) != 0) fail("the address is misaligned");
  for (const Allocation& allocation : device.allocations) {
    if (gap(allocation) <= 0 && (allocation.writable || access == Access::kLoad)) {
      return reinterpret_cast<u32*>(address);
    }
  }
  const Allocation& nearest = *std::ranges::min_element(device.allocations, {}, gap);
  fail("out of bounds, at byte ", i64(address - nearest.address), " of ", nearest.name,
       ", which has ", nearest.bytes, nearest.writable ? "" : " and is read-only");
}

// A lane's access. The words past those in range load as zeros, and are not stored.
struct Span {
  u64 address;
  int words_in_range;
};

template <class Locate>
void transfer(Wave& wave, const Operand& data, Access access, Locate locate) {
  for (int lane = 0; lane < kLanes; ++lane) {
    if (!wave.is_active(lane)) continue;
    const auto [address, words] = locate(lane);
    u32* const memory = words > 0 ? checked(address, words, access) : nullptr;
    for (int i = 0; i < data.count; ++i) {
      u32& own = wave.vector(data, i)[lane];
      if (access == Access::kLoad) own = i < words ? memory[i] : 0;
      if (access == Access::kStore && i < words) memory[i] = own;
    }
  }
}

// A load is `data, address, base` and a store `address, data, base`. With a scalar base, the
// address is a 32-bit offset. A flat access has no base, and here never goes to LDS or scratch.
auto global_addresses(Wave& wave, const Instruction& own, Access access) {
  const Operand& address = own.operands[access == Access::kLoad];
  const u64 base = (own.operands.size() > 2 ? wave.scalar<u64>(own.operands[2]) : 0) + own.offset;
  return [&wave, &address, base](int lane) {
    const u64 high = address.count == 2 ? wave.vector(address, 1)[lane] : 0;
    return base + (high << 32 | wave.vector(address)[lane]);
  };
}

void access_global(Wave& wave, const Instruction& own, Access access) {
  const Operand& data = own.operands[access == Access::kStore];
  const auto address_of = global_addresses(wave, own, access);
  transfer(wave, data, access, [&](int lane) { return Span{address_of(lane), data.count}; });
}

// Its whole word must be in bounds.
void load_global_byte(Wave& wave, const Instruction& own) {
  const auto address_of = global_addresses(wave, own, Access::kLoad);
  for (int lane = 0; lane < kLanes; ++lane) {
    if (!wave.is_active(lane)) continue;
    const u64 address = address_of(lane), byte = address % sizeof(u32);
    wave.vector(own.operands[0])[lane] =
        *checked(address - byte, 1, Access::kLoad) >> 8 * byte & 0xff;
  }
}

// The last three operands: each lane's offset, the descriptor and the wave's offset.
auto buffer_spans(Wave& wave, const Instruction& own, int words) {
  const Operand* const operands = &own.operands.back() - 2;
  const u64 base = wave.pair(operands[1].first);
  if (base >> 48 != 0) fail("a descriptor with a stride is not modelled");
  if (wave.scalars[operands[1].first + 3] != 0x20000)
    fail("the descriptor's format is not modelled");
  const i64 size = wave.scalars[operands[1].first + 2], wave_offset = wave.scalar<u32>(operands[2]);
  return [=, &own, offsets = wave.read<u32>(operands[0])](int lane) {
    const i64 offset = u32(offsets[lane] + own.offset) + wave_offset;
    return Span{base + offset, int(std::clamp<i64>((size - offset) / 4, 0, words))};
  };
}

void copy_to_lds(Wave& wave, const Instruction& own) {
  const auto locate = buffer_spans(wave, own, 1);
  for (int lane = 0; lane < kLanes; ++lane) {
    if (!wave.is_active(lane)) continue;
    const auto [address, words] = locate(lane);
    const u32 target = wave.scalars[kM0] + own.offset + lane * sizeof(u32);
    wave.lds->write(wave, kVectorMemory, target, words ? *checked(address, 1, Access::kLoad) : 0);
  }
}

void access_buffer(Wave& wave, const Instruction& own, Access access) {
  if (own.to_lds) return copy_to_lds(wave, own);
  transfer(wave, own.operands[0], access, buffer_spans(wave, own, own.operands[0].count));
}

void load_scalars(Wave& wave, const Instruction& own) {
  const Operand& data = own.operands[0];
  const u64 address = wave.pair(own.source(0).first) + wave.scalar<u64>(own.source(1)) + own.offset;
  std::copy_n(checked(address, data.count, Access::kLoad), data.count, &wave.scalars[data.first]);
}

}  // namespace

void add_memory_opcodes(Opcodes& table) {
  const auto add = [&](const std::string& space, const std::string& width, auto run) {
    using namespace std::placeholders;
    table[space + "_load_dword" + width] = {Unit::kMemory, 1,
                                            std::bind(run, _1, _2, Access::kLoad)};
    table[space + "_store_dword" + width] = {Unit::kMemory, 0,
                                             std::bind(run, _1, _2, Access::kStore)};
  };
  for (const std::string width : {"", "x2", "x3", "x4"}) {
    add("global", width, access_global);
    add("flat", width, access_global);
    add("buffer", width, access_buffer);
  }
  table["global_load_ubyte"] = {Unit::kMemory, 1, load_global_byte};
  for (const std::string width : {"", "x2", "x4", "x8", "x16"}) {
    table["s_load_dword" + width] = {Unit::kScalarMemory, 1, load_scalars};
  }
}

}  // namespace jax_attn::interpreter
