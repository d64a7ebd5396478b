// Allocation, loads, stores and fences. A load's registers hold a marked NaN until its wait.
#include "machine/tensor_memory.h"

#include <bit>
#include <cstring>

#include "cuda/device/ptx/math.h"
#include "cuda/device/ptx/tensor_memory.h"
#include "machine/device.h"
#include "machine/memory.h"

namespace jax_attn::sim {

TensorMemory::TensorMemory(Block& block, int columns, int blocks)
    : block(block), columns(columns), blocks(blocks) {
  std::memset(words, kNanByte, sizeof words);
}

bool TensorMemory::is_before(Use earlier, bool was_write, Use use, const Clock& clock) const {
  if (earlier.agent == kTensorCores) {
    return use.agent == kTensorCores ||
           clock.knows({block.first_agent + kTensorCores, earlier.number});
  }
  const Warp& warp = block.warps[earlier.agent];
  const auto count = [&](TensorCounts counts) { return was_write ? counts.stores : counts.loads; };
  if (use.agent == earlier.agent) return earlier.number <= count(warp.tensor_finished);
  const auto fence =
      std::ranges::lower_bound(warp.tensor_fences, earlier.number, {},
                               [&](const TensorFence& each) { return count(each.finished); });
  return fence != warp.tensor_fences.end() && clock.knows({warp.agent, fence->epoch});
}

void TensorMemory::touch(const char* what, Use use, const Clock& clock, int quarter, uint32_t first,
                         int count, bool is_write) {
  if (first + uint64_t(count) > uint64_t(columns)) {
    fail(what, " is out of bounds, at column ", first, " of ", columns, " in tensor memory");
  }
  for (uint32_t column = first; column < first + count; ++column) {
    Cell& cell = cells_[quarter][column];
    const auto require_after = [&](Use earlier, bool was_write) {
      if (is_before(earlier, was_write, use, clock)) return;
      fail("race at column ", column, " of tensor memory: ", what, " is not ordered with a ",
           was_write ? "write" : "read", " by ", name_of_reader(earlier.agent),
           "; a wait, a commit or a fence is missing");
    };
    require_after(cell.write, true);
    if (!is_write) {
      cell.reads[use.agent / kQuarters] = use;
      continue;
    }
    for (const Use read : cell.reads) require_after(read, false);
    cell = {use, {}};
  }
}

TensorMemory& tensor_memory_of(const char* what, Block& block, int blocks) {
  if (!block.tensor_memory) fail(what, " finds no tensor memory allocated in block ", block.index);
  if (blocks && blocks != block.tensor_memory->blocks)
    fail(what, " has another cta_group than the allocation");
  return *block.tensor_memory;
}

namespace {

// Returns this thread's first word.
uint32_t* start_access(const char* what, uint32_t address, int count, bool is_write) {
  TensorMemory& memory = tensor_memory_of(what, this_block());
  Warp& warp = this_warp();
  const uint32_t quarter = warp.index % memory.kQuarters, column = address & 0xffff;
  if (address >> 16 != quarter * kLanes)
    fail(what, " is for lane ", address >> 16, ", which this warp does not own");
  auto& slots = collective_slots();
  slots[this_thread().lane()][0] = address;
  converge(what, [&] {
    if (std::ranges::any_of(slots, [&](const auto& slot) { return slot[0] != address; })) {
      fail("the lanes of a warp give ", what, " different addresses");
    }
    const uint32_t number = ++(is_write ? warp.tensor_issued.stores : warp.tensor_issued.loads);
    memory.touch(what, {warp.index, number}, warp.tensor_clock, quarter, column, count, is_write);
  });
  return &memory.words[quarter * kLanes + this_thread().lane()][column];
}

constexpr int kLoadWords = 32;

}  // namespace

void allocate_tensor_memory(uint32_t& result, int columns, int blocks) {
  const int capability = device.settings.compute_capability;
  if (capability != 100 && capability != 103) fail("sm_", capability, " has no tensor memory");
  converge("tcgen05.alloc", [&] {
    if (columns < 32 || columns > TensorMemory::kColumns ||
        !std::has_single_bit(unsigned(columns))) {
      fail("tensor memory cannot be allocated in ", columns, " columns");
    }
    if (this_block().tensor_memory)
      fail("tensor memory is allocated after the permit was given up");
    block_of_rank("tcgen05.alloc", blocks - 1);
    this_block().tensor_memory = std::make_shared<TensorMemory>(this_block(), columns, blocks);
    const uint32_t address = 0;
    store_shared(ptx::shared_address(&result), &address, sizeof address);
  });
}

void free_tensor_memory(uint32_t address, int columns, int blocks) {
  const char* const what = "tcgen05.dealloc";
  converge(what, [&] {
    TensorMemory& memory = tensor_memory_of(what, this_block(), blocks);
    if (address != 0 || columns != memory.columns) fail(what, " is not of what was allocated");
    for (int quarter = 0; quarter < memory.kQuarters; ++quarter) {
      memory.touch(what, {this_warp().index, 0}, this_warp().tensor_clock, quarter, 0, columns,
                   true);
    }
    this_block().tensor_memory.reset();
  });
}

void start_tensor_load(float* values, float* maximum, uint32_t address) {
  if (maximum && !ptx::is_sm103()) fail("only sm_103a has tcgen05.ld.red");
  this_thread().tensor_loads.push_back(
      {values, maximum, start_access("tcgen05.ld", address, kLoadWords, false)});
  std::fill_n(values, kLoadWords, std::bit_cast<float>(kUnfinishedBits));
  if (maximum) *maximum = values[0];
}

void start_tensor_store(uint32_t address, const uint32_t* words, int count) {
  std::copy_n(words, count, start_access("tcgen05.st", address, count, true));
}

}  // namespace jax_attn::sim

namespace jax_attn::ptx {

using namespace sim;

bool is_sm103() { return device.settings.compute_capability == 103; }

void fence_before_sync() {
  Warp& warp = this_warp();
  const TensorCounts last =
      warp.tensor_fences.empty() ? TensorCounts{} : warp.tensor_fences.back().finished;
  if (last.loads == warp.tensor_finished.loads && last.stores == warp.tensor_finished.stores)
    return;
  warp.tensor_fences.push_back({warp.tensor_finished, warp.now().epoch});
}

void fence_after_sync() { this_warp().tensor_clock = this_warp().clock; }

void finish_tensor_loads() {
  for (const TensorLoad& load : this_thread().tensor_loads) {
    std::memcpy(load.values, load.source, kLoadWords * sizeof(float));
    if (!load.maximum) continue;
    *load.maximum = load.values[0];
    for (int i = 1; i < kLoadWords; ++i) *load.maximum = max(*load.maximum, load.values[i]);
  }
  this_thread().tensor_loads.clear();
  converge("tcgen05.wait::ld",
           [] { this_warp().tensor_finished.loads = this_warp().tensor_issued.loads; });
}

void finish_tensor_stores() {
  converge("tcgen05.wait::st",
           [] { this_warp().tensor_finished.stores = this_warp().tensor_issued.stores; });
}

}  // namespace jax_attn::ptx
