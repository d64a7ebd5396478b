#include "machine/scheduler.h"

#include <algorithm>
#include <numeric>
#include <random>

#include "machine/device.h"
#include "machine/mbarrier.h"
#include "machine/state.h"

namespace jax_attn::sim {
namespace {

struct Fault {
  std::string report;
};

const KernelCall* current_call;
std::optional<Fault> fault_in_fiber;

// Stacks are kept from launch to launch.
Fiber& pooled_fiber(size_t index) {
  static std::deque<Fiber> fibers;
  while (fibers.size() <= index) fibers.emplace_back();
  return fibers[index];
}

// A fiber serves the same thread of one block after another.
[[noreturn]] void run_threads() {
  while (true) {
    const KernelCall call = *current_call;  // on this stack, where the hooks allow its use
    call.invoke(call.params);
    Thread& thread = this_thread();
    if (thread.products_issued != this_warp().products_retired) {
      fail("the thread exits while a wgmma is unfinished; a wait is missing");
    }
    if (!thread.copies.empty()) fail("the thread exits with a copy in flight; a wait is missing");
    thread.exited = true;
    --this_block().live_threads;
    thread.fiber->suspend();
  }
}

class Scheduler {
 public:
  explicit Scheduler(const cuda::LaunchConfig& config)
      : config_(config),
        random_(device.settings.seed * 7919 + device.launches),
        clusters_(std::clamp<size_t>(device.settings.multiprocessors / cluster_blocks(config), 1,
                                     config.blocks[0] / cluster_blocks(config))),
        resident_(clusters_.size() * cluster_blocks(config)),
        order_(resident_.size() * config.threads[0] / kLanes) {
    std::iota(order_.begin(), order_.end(), 0);
    for (size_t i = 0; i < order_.size() * kLanes; ++i) pooled_fiber(i).restart(run_threads);
  }

  void run() {
    while (replace_finished_clusters()) {
      if (!run_some_warp() && !land_a_copy(/*awaited_first=*/true)) report_deadlock();
      if (!device.settings.copies_land_late && one_in(2)) land_a_copy(/*awaited_first=*/false);
    }
  }

 private:
  bool one_in(uint32_t count) { return random_() % count == 0; }

  // Returns whether any block is still resident.
  bool replace_finished_clusters() {
    bool any = false;
    for (Cluster& cluster : clusters_) {
      if (std::ranges::all_of(cluster.blocks, has_exited)) replace(cluster);
      any |= !cluster.blocks.empty();
    }
    return any;
  }

  static bool has_exited(const std::unique_ptr<Block>& block) {
    if (block->live_threads > 0) return false;
    if (!block->copies.empty()) fail("block ", block->index, " exits with a copy in flight");
    if (block->tensor_memory) fail("block ", block->index, " exits without freeing tensor memory");
    return true;
  }

  void replace(Cluster& cluster) {
    const int blocks = cluster_blocks(config_), threads = config_.threads[0];
    const size_t first_slot = (&cluster - clusters_.data()) * blocks;
    if (!cluster.blocks.empty()) cluster = {};
    for (size_t slot = first_slot; slot < first_slot + blocks; ++slot) {
      resident_[slot] = nullptr;
      if (next_block_ == config_.blocks[0]) continue;
      cluster.blocks.push_back(
          std::make_unique<Block>(next_block_++, threads, config_.shared_bytes, cluster, blocks));
      resident_[slot] = cluster.blocks.back().get();
      for (int i = 0; i < threads; ++i)
        resident_[slot]->thread(i).fiber = &pooled_fiber(slot * threads + i);
    }
  }

  // Warps have priorities that change only now and then. So some run as far ahead as the barriers
  // let them while others starve, which an even rotation would never show.
  bool run_some_warp() {
    if (one_in(256)) std::shuffle(order_.begin(), order_.end(), random_);
    // Asking every waiting lane before each turn would cost as much as the turns.
    if (!one_in(8) && run_warp(last_warp_)) return true;
    return std::ranges::any_of(order_, [&](int id) { return run_warp(last_warp_ = id); });
  }

  bool run_warp(int id) {
    const size_t warps = config_.threads[0] / kLanes;
    Block* const block = resident_[id / warps];
    return block && run_lanes(block->warps[id % warps]);
  }

  bool run_lanes(Warp& warp) {
    bool ran = false;
    for (Thread& thread : warp.threads) {
      if (thread.exited || (thread.wait && !thread.wait->is_over())) continue;
      thread.wait = nullptr;
      running.thread = &thread;
      thread.fiber->resume();
      running.thread = nullptr;
      if (fault_in_fiber) throw *fault_in_fiber;
      ran = true;
    }
    return ran;
  }

  bool land_a_copy(bool awaited_first) {
    std::vector<std::pair<Block*, size_t>> all, awaited;
    for (Block* const block : resident_) {
      for (size_t i = 0; block && i < block->copies.size(); ++i) {
        all.emplace_back(block, i);
        if (block->copies[i].barrier->is_awaited) awaited.emplace_back(block, i);
      }
    }
    if (all.empty()) return false;
    const auto& candidates = awaited_first && !awaited.empty() ? awaited : all;
    const auto [block, index] = candidates[random_() % candidates.size()];
    const Copy copy = std::move(block->copies[index]);
    block->copies.erase(block->copies.begin() + index);
    land(*block, copy);
    return true;
  }

  [[noreturn]] void report_deadlock() const {
    const Block& block = **std::find_if(resident_.begin(), resident_.end(), [](const Block* block) {
      return block && block->live_threads > 0;
    });
    std::string report = text("deadlock in block ", block.index);
    for (const Warp& warp : block.warps) {
      const auto waiting = std::find_if(std::begin(warp.threads), std::end(warp.threads),
                                        [](const Thread& thread) { return !thread.exited; });
      if (waiting == std::end(warp.threads)) continue;
      report += text("\n  warp ", warp.index, " waits for ", waiting->wait->describe());
    }
    fail_with(report);
  }

  const cuda::LaunchConfig& config_;
  std::mt19937 random_;
  std::vector<Cluster> clusters_;
  std::vector<Block*> resident_;
  std::vector<int> order_;
  int last_warp_ = 0;
  unsigned next_block_ = 0;
};

}  // namespace

Block::Block(int index, int threads, uint32_t shared_bytes, Cluster& cluster, int cluster_blocks)
    : index(index),
      cluster(cluster),
      agents(kMaxAgents / cluster_blocks),
      first_agent(index % cluster_blocks * agents),
      live_threads(threads),
      warps(threads / kLanes),
      shared_pages(new SharedPage[shared_bytes / sizeof(SharedPage) + 1]),
      shared(reinterpret_cast<std::byte*>(shared_pages.get()), shared_bytes),
      races(shared_bytes, first_agent) {
  std::ranges::fill(shared, std::byte{kNanByte});
  for (int i = 0; i < threads; ++i) {
    thread(i).index = i;
    thread(i).warp = &warps[i / kLanes];
  }
  for (Warp& warp : warps) {
    warp.index = &warp - warps.data();
    warp.agent = first_agent + warp.index;
    warp.block = this;
    warp.registers = std::min(kRegisterFile / threads, 255) / 8 * 8;
    warp.tick();
  }
}

void fail_with(const std::string& report) {
  Thread* const thread = running.thread;
  if (!thread) throw Fault{report};
  // No exception can leave the hooks on plain accesses, so the fiber is abandoned instead.
  fault_in_fiber = Fault{text("block ", this_block().index, ", warp ", this_warp().index, ", lane ",
                              thread->lane(), ": ", report)};
  thread->fiber->suspend();
  __builtin_unreachable();
}

int cluster_blocks(const cuda::LaunchConfig& config) {
  for (unsigned i = 0; i < config.attribute_count; ++i) {
    if (config.attributes[i].id == cuda::LaunchAttribute::kClusterSize)
      return config.attributes[i].value[0];
  }
  return 1;
}

std::optional<std::string> run_grid(const cuda::LaunchConfig& config, const KernelCall& call) {
  current_call = &call;
  fault_in_fiber.reset();
  running = {nullptr, static_cast<int>(config.blocks[0]), call.params, call.params_bytes};
  try {
    Scheduler(config).run();
    return std::nullopt;
  } catch (const Fault& fault) {
    return fault.report;
  }
}

}  // namespace jax_attn::sim
