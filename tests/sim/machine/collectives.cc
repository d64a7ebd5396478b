// Thread identity, shuffles, votes, barriers and setmaxnreg.
#include <bit>

#include "cuda/device/ptx/cluster.h"
#include "cuda/device/ptx/thread.h"
#include "machine/state.h"

namespace jax_attn::sim {
namespace {

// Every lane's value.
const auto& gather(const char* instruction, uint32_t value) {
  auto& slots = collective_slots();
  slots[this_thread().lane()][0] = value;
  converge(instruction);
  return slots;
}

void arrive_at_named_barrier(int id, int threads, bool waits) {
  Block& block = this_block();
  Warp& warp = this_warp();
  if (id < 0 || id >= kNamedBarriers || threads % kLanes != 0) {
    fail("there is no named barrier ", id, " of ", threads, " threads");
  }
  NamedBarrier& barrier = block.named_barriers[id];
  const uint32_t own_bit = 1u << warp.index;

  converge("bar", [&] {
    if (barrier.arrived_warps & own_bit) fail("the warp arrives twice at named barrier ", id);
    if (barrier.arrived_warps && barrier.expected_threads != threads) {
      fail("named barrier ", id, " is used for ", barrier.expected_threads, " and ", threads,
           " threads at once");
    }
    barrier.expected_threads = threads;
    barrier.arrived_warps |= own_bit;
    if (waits) barrier.waiting_warps |= own_bit;
    warp.release_to(barrier.clock);
    if (std::popcount(barrier.arrived_warps) * kLanes < threads) return;
    for (Warp& other : block.warps) {
      if (barrier.waiting_warps >> other.index & 1) other.clock.merge(barrier.clock);
    }
    barrier = {};
  });
  if (!waits) return;
  wait_until([&] { return !(barrier.waiting_warps & own_bit); },
             [&] {
               return text("named barrier ", id, ", which has ",
                           std::popcount(barrier.arrived_warps) * kLanes, " of ", threads,
                           " threads");
             });
}

}  // namespace

uint32_t shuffle_xor(uint32_t bits, int lane_mask) {
  return gather("shfl.bfly", bits)[(this_thread().lane() ^ lane_mask) % kLanes][0];
}

uint32_t shuffle(uint32_t bits, int source_lane) {
  return gather("shfl.idx", bits)[source_lane % kLanes][0];
}

void set_registers(int count, bool grow) {
  Block& block = this_block();
  Warp& warp = this_warp();
  converge("setmaxnreg", [&] {
    const int change = (count - warp.registers) * kLanes;
    if (count % 8 != 0 || count < 24 || count > 256 || (grow ? change < 0 : change > 0)) {
      fail("setmaxnreg cannot go from ", warp.registers, " to ", count, " registers");
    }
    wait_until(
        [&] { return change <= block.spare_registers; },
        [&] { return text(change, " registers, of which ", block.spare_registers, " are free"); });
    block.spare_registers -= change;
    warp.registers = count;
  });
}

}  // namespace jax_attn::sim

namespace jax_attn::ptx {

using namespace sim;

uint32_t thread_index() { return this_thread().index; }
int block_index() { return this_block().index; }
int block_count() { return running.blocks; }

// On the hardware the other lanes' values would quietly be dropped.
int uniform(int value) {
  const int first = gather("shfl.idx", value)[0][0];
  if (first != value)
    fail("a value taken as uniform is ", value, " here and ", first, " in lane 0");
  return first;
}

bool any_lane(bool predicate) {
  const auto& votes = gather("vote.any", predicate);
  return std::any_of(std::begin(votes), std::end(votes), [](const auto& vote) { return vote[0]; });
}

uint32_t ballot(bool predicate) {
  const auto& votes = gather("vote.ballot", predicate);
  uint32_t bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits |= votes[lane][0] << lane;
  return bits;
}

bool elect_one() {
  converge("elect");
  return this_thread().lane() == 0;
}

void sync_warp() { converge("bar.warp.sync"); }
void sync_block() { named_barrier_sync(0, this_block().warps.size() * kLanes); }
void named_barrier_sync(int id, int threads) { arrive_at_named_barrier(id, threads, true); }
void named_barrier_arrive(int id, int threads) { arrive_at_named_barrier(id, threads, false); }

void sync_cluster() {
  Cluster& cluster = this_block().cluster;
  const int warps = cluster.blocks.size() * this_block().warps.size();
  const int64_t passed = cluster.barriers_passed;
  converge("barrier.cluster", [&] {
    this_warp().release_to(cluster.gathering);
    if (++cluster.arrived_warps < warps) return;
    for (const auto& block : cluster.blocks) {
      for (Warp& warp : block->warps) warp.clock.merge(cluster.gathering);
    }
    cluster.arrived_warps = 0;
    ++cluster.barriers_passed;
  });
  wait_until([&] { return cluster.barriers_passed != passed; },
             [&] {
               return text("the cluster's barrier, which has ", cluster.arrived_warps, " of ",
                           warps, " warps");
             });
}

}  // namespace jax_attn::ptx
