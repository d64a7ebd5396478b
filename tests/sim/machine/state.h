// The state of a running block, and what the instructions' models may ask of the scheduler.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <sstream>
#include <string>
#include <vector>

#include "cuda/device/ptx/wgmma.h"
#include "machine/fiber.h"
#include "machine/races.h"

namespace jax_attn::sim {

inline constexpr int kLanes = 32;
inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kMaxClusterBlocks = 2;
inline constexpr int kNamedBarriers = 16;
inline constexpr int kRegisterFile = 64 * 1024;
inline constexpr uint32_t kMaxSharedBytes = 227 * 1024;
inline constexpr uint32_t kSharedBase = 1024;  // the hardware reserves what lies below
inline constexpr int kRankShift = 24;
inline constexpr int kNanByte = 0xff;  // in every float format

struct Block;
struct TensorMemory;
struct Warp;

// What a suspended thread waits for.
struct Wait {
  virtual bool is_over() const = 0;
  virtual std::string describe() const = 0;
};

// A cp.async that its thread has not yet waited for.
struct ThreadCopy {
  uint32_t offset;
  int bytes;
  const void* source;  // null for zeros
  int64_t group;
};

// A tcgen05.ld that its thread has not yet waited for.
struct TensorLoad {
  float* values;
  float* maximum;  // or null
  const uint32_t* source;
};

// How many of a warp's tcgen05 loads and stores.
struct TensorCounts {
  uint32_t loads = 0;
  uint32_t stores = 0;
};

struct TensorFence {
  TensorCounts finished;
  uint32_t epoch;
};

// What each lane hands to a collective, or gets from it.
using CollectiveSlots = uint32_t[kLanes][6];

struct Thread {
  int index;
  Warp* warp;
  Fiber* fiber;
  const Wait* wait = nullptr;
  bool exited = false;
  std::vector<uint32_t> proxy_fences;  // its warp's epoch at each
  std::vector<ThreadCopy> copies;
  int64_t copy_groups = 0;  // committed
  int64_t products_issued = 0;
  int64_t groups_committed = 0;
  bool wgmma_fenced = false;
  std::vector<TensorLoad> tensor_loads;

  int lane() const { return index % kLanes; }
};

// A warp's share of a wgmma that has been issued and not yet waited for.
struct Product {
  struct Sums;

  WgmmaInstruction instruction;
  int64_t group;
  Clock clock_at_issue;
  std::shared_ptr<Sums> sums;  // shared with the unfinished products on the same registers
  bool takes_registers;        // as the first of those
  const uint32_t* a_registers[kLanes];
  uint32_t a_at_issue[kLanes][4];
};

struct Warp {
  int index;
  uint32_t agent;
  Block* block;
  Thread threads[kLanes];
  Clock clock;
  Clock fenced;   // what it knew at its last proxy fence
  int registers;  // a thread

  // The meeting point of collectives. A lane may post to the next before others have read the last.
  const char* collective = nullptr;
  int arrived = 0;
  int64_t collectives_done = 0;
  CollectiveSlots posted[2];

  std::deque<Product> products;
  int64_t products_retired = 0;

  TensorCounts tensor_issued, tensor_finished;
  std::vector<TensorFence> tensor_fences;  // before a synchronisation
  Clock tensor_clock;                      // what it knew at its last fence after one

  int64_t products_issued() const { return products_retired + products.size(); }
  Stamp now() const { return {agent, clock.epochs[agent]}; }
  void tick() { ++clock.epochs[agent]; }

  // Hands all that this warp has done so far to whoever merges `target`.
  void release_to(Clock& target) {
    target.merge(clock);
    tick();
  }
};

struct NamedBarrier {
  int expected_threads = 0;
  uint32_t arrived_warps = 0;
  uint32_t waiting_warps = 0;
  Clock clock;
};

struct MbarrierState {
  uint32_t offset;
  uint32_t agent;
  Stamp initialised;
  int arrivals;
  int pending_arrivals;
  int64_t pending_bytes = 0;
  int64_t bytes_in_flight = 0;
  uint32_t phase = 0;
  bool is_awaited = false;
  Clock gathering;
  Clock completed;
};

struct Copy {
  MbarrierState* barrier;
  int bytes;
  std::function<void()> write;
};

// The blocks that start and end together. Unless a launch asks for more, that is one.
struct Cluster {
  std::vector<std::unique_ptr<Block>> blocks;
  int arrived_warps = 0;  // at its barrier
  int64_t barriers_passed = 0;
  Clock gathering;
};

// Kernels declare tiles to be aligned like this, and the host's compiler relies on that.
struct alignas(kSharedBase) SharedPage {
  std::byte bytes[kSharedBase];
};

struct Block {
  Block(int index, int threads, uint32_t shared_bytes, Cluster& cluster, int cluster_blocks);

  int index;
  Cluster& cluster;
  uint32_t agents;  // its share of the cluster's
  uint32_t first_agent;
  int live_threads;
  int spare_registers = 0;
  std::vector<Warp> warps;
  std::unique_ptr<SharedPage[]> shared_pages;
  std::span<std::byte> shared;  // within those
  RaceDetector races;
  NamedBarrier named_barriers[kNamedBarriers];
  std::map<uint32_t, MbarrierState> mbarriers;
  std::vector<Copy> copies;                     // in flight
  std::shared_ptr<TensorMemory> tensor_memory;  // while it is allocated

  // The address of its first shared byte, whose upper bits are its rank in the cluster.
  uint32_t window() const { return (first_agent / agents << kRankShift) + kSharedBase; }

  Thread& thread(int i) { return warps[i / kLanes].threads[i % kLanes]; }
};

// What is running. `thread` is null in host code and in the scheduler.
struct Running {
  Thread* thread = nullptr;
  int blocks;
  const void* params;
  size_t params_bytes;
};

extern Running running;

inline Thread& this_thread() { return *running.thread; }
inline Warp& this_warp() { return *running.thread->warp; }
inline Block& this_block() { return *running.thread->warp->block; }

template <class... Parts>
std::string text(Parts... parts) {
  std::ostringstream stream;
  (stream << ... << parts);
  return stream.str();
}

inline std::string name_of_reader(int index) {
  return index == kTensorCores ? "the tensor cores" : text("warp ", index);
}

// Ends the launch with this report, which gains the place of the running thread.
[[noreturn]] void fail_with(const std::string& report);

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(Parts... parts) {
  fail_with(text(parts...));
}

// The block of this rank in the running thread's cluster.
inline Block& block_of_rank(const char* what, uint32_t rank) {
  const auto& blocks = this_block().cluster.blocks;
  if (rank >= blocks.size()) fail(what, " is for rank ", rank, " in a cluster of ", blocks.size());
  if (blocks[rank]->live_threads == 0)
    fail(what, " reaches block ", blocks[rank]->index, ", which has exited");
  return *blocks[rank];
}

// Suspends the running thread, unless the wait is over already. `describe` is for a deadlock.
template <class IsOver, class Describe>
void wait_until(IsOver is_over, Describe describe) {
  struct Condition : Wait {
    Condition(IsOver& over, Describe& text) : over(over), text(text) {}
    bool is_over() const override { return over(); }
    std::string describe() const override { return text(); }
    IsOver& over;
    Describe& text;
  };
  if (is_over()) return;
  const Condition condition(is_over, describe);
  Thread& thread = this_thread();
  thread.wait = &condition;
  thread.fiber->suspend();
}

// The slots in which the lanes of the next collective leave their operands.
inline auto& collective_slots() { return this_warp().posted[this_warp().collectives_done % 2]; }

// Waits for all 32 lanes. The last to arrive runs `action` for the warp, before any goes on.
template <class Action>
void converge(const char* instruction, Action action) {
  Warp& warp = this_warp();
  if (warp.arrived++ == 0) warp.collective = instruction;
  if (warp.collective != instruction && std::string_view(warp.collective) != instruction) {
    fail("the warp has diverged: this lane is at ", instruction, " and another at ",
         warp.collective);
  }
  const int64_t done = warp.collectives_done;
  if (warp.arrived < kLanes) {
    return wait_until([&] { return warp.collectives_done != done; },
                      [&] { return text("the other lanes at ", instruction); });
  }
  action();
  warp.arrived = 0;
  ++warp.collectives_done;
}

inline void converge(const char* instruction) {
  converge(instruction, [] {});
}

}  // namespace jax_attn::sim
