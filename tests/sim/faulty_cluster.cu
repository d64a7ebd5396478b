// A pair of blocks, of which the first sends two words to the second through one slot, and the
// faults that can be planted in that.
#include "cuda/device/ptx/cluster.h"
#include "machine/device.h"
#include "machine/launching.h"

using namespace jax_attn;

namespace {

constexpr int kWords = 2, kWarpThreads = 32;

// In the order of CLUSTER_FAULTS in test_faults.py.
enum class Fault { kNone, kNoClusterBarrier, kNoWaitForRelease, kEarlyExit };

struct Params {
  int* out;
  Fault fault;
};

struct Storage {
  ptx::Mbarrier full;
  ptx::Mbarrier empty;
  int slot;
};

void send(Fault fault, Storage& shared) {
  for (int word = 0; word < kWords; ++word) {
    ptx::store_async_at(shared.slot, word + 1, shared.full, 1);
    const bool skips =
        word == kWords - 1 ? fault == Fault::kEarlyExit : fault == Fault::kNoWaitForRelease;
    if (!skips) ptx::mbarrier_wait(shared.empty, word % 2);
  }
}

void receive(int* out, Storage& shared) {
  for (int word = 0; word < kWords; ++word) {
    ptx::mbarrier_arrive_expecting(shared.full, sizeof(int));
    ptx::mbarrier_wait(shared.full, word % 2);
    out[word] = shared.slot;
    ptx::mbarrier_arrive_at(shared.empty, 0);
  }
}

__global__ void kernel(const __grid_constant__ Params params) {
  Storage& shared = ptx::shared_storage<Storage>();
  if (ptx::thread_index() == 0) {
    ptx::mbarrier_init(shared.full, 1);
    ptx::mbarrier_init(shared.empty, 1);
  }
  if (params.fault != Fault::kNoClusterBarrier) ptx::sync_cluster();
  if (ptx::thread_index() != 0) return;
  ptx::block_index() == 0 ? send(params.fault, shared) : receive(params.out, shared);
}

}  // namespace

// Returns the simulator's report, which is empty if it found nothing.
extern "C" [[gnu::visibility("default")]] const char* run_faulty_cluster(int fault, int* out) {
  sim::DeviceCall call;
  call.add_output("out", out, kWords * sizeof(int));
  return sim::report_on<Params, kernel>("the faulty cluster",
                                        {.blocks = 2, .threads = kWarpThreads, .cluster_blocks = 2},
                                        sizeof(Storage), {out, static_cast<Fault>(fault)});
}
