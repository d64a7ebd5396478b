// One product in tensor memory, between a store of its left operand and a load of its result, and
// the faults that can be planted in that.
#include "cuda/device/sm100/block.h"
#include "machine/device.h"
#include "machine/launching.h"

using namespace jax_attn;
using namespace sm100;

namespace {

constexpr int kTerms = 64, kColumns = kRun, kOperandColumn = 32, kAllocated = 64;
using Step = Product<BFloat16, 1, kTile, kColumns, kTerms, InTensorMemory<>, TileRows<kColumns>>;

// In the order of TENSOR_MEMORY_FAULTS in test_faults.py.
enum class Fault {
  kNone,
  kNoWaitForStore,
  kNoFenceBeforeSync,
  kNoFenceAfterSync,
  kNoProxyFence,
  kNoWaitForProduct,
  kNoWaitForLoad,
  kForeignLanes,
  kPastAllocation,
  kFreedEarly,
  kNeverFreed,
};

struct Params {
  uint32_t* out;
  Fault fault;
};

struct Storage {
  SharedTile<BFloat16, kColumns, kTerms> ones;
  ptx::Mbarrier done;
  uint32_t tensor_memory;
};

void meet(Fault fault = Fault::kNone) {
  if (fault != Fault::kNoFenceBeforeSync) ptx::fence_before_sync();
  ptx::sync_block();
  if (fault != Fault::kNoFenceAfterSync) ptx::fence_after_sync();
}

// Each row of the left operand is filled with its own index.
void write_operands(Fault fault, Storage& shared, uint32_t own_lanes) {
  const uint32_t one = ptx::pack<BFloat16>(1.0f, 1.0f);
  for (int column = 0; own_lane() < kColumns && column < kTerms; column += tma::kChunkColumns)
    ptx::store_shared_words(shared.ones.chunk_address(own_lane(), column), {one, one, one, one});
  if (fault != Fault::kNoProxyFence) ptx::fence_async_proxy();

  uint32_t words[kTerms / 2];
  for (uint32_t& word : words) word = ptx::pack<BFloat16>(own_lane(), own_lane());
  ptx::start_tensor_store(own_lanes + kOperandColumn + (fault == Fault::kPastAllocation), words);
  if (fault != Fault::kNoWaitForStore) ptx::finish_tensor_stores();
}

__global__ void kernel(const __grid_constant__ Params params) {
  const Fault fault = params.fault;
  Storage& shared = ptx::shared_storage<Storage>();
  if (ptx::thread_index() == 0) ptx::mbarrier_init(shared.done, 1);
  if (warp::index() == 0) ptx::allocate_tensor_memory<1>(shared.tensor_memory, kAllocated);
  meet();
  const uint32_t base = shared.tensor_memory;
  const uint32_t own_lanes = base + (warp::index() * warp::kThreads << 16);

  write_operands(fault, shared, own_lanes);
  meet(fault);
  if (warp::index() == 0 && ptx::elect_one()) {
    start_product<Step>(base, base + kOperandColumn, ptx::shared_address(&shared.ones), false);
    ptx::commit_mmas<1>(shared.done);
  }
  ptx::sync_block();
  if (fault != Fault::kNoWaitForProduct) ptx::mbarrier_wait(shared.done, 0);
  ptx::fence_after_sync();

  float sums[kColumns];
  ptx::start_tensor_load(sums, fault == Fault::kForeignLanes ? base : own_lanes);
  if (fault != Fault::kNoWaitForLoad) ptx::finish_tensor_loads();
  params.out[own_lane()] = ptx::pack<BFloat16>(sums[0], sums[kColumns - 1]);
  fault == Fault::kFreedEarly ? ptx::sync_block() : meet();
  if (warp::index() == 0 && fault != Fault::kNeverFreed)
    ptx::free_tensor_memory<1>(base, kAllocated);
}

}  // namespace

// Returns the simulator's report, which is empty if it found nothing.
extern "C" [[gnu::visibility("default")]] const char* run_faulty_tensor_memory(int fault,
                                                                               uint32_t* out) {
  sim::DeviceCall call;
  call.add_output("out", out, kTile * sizeof *out);
  return sim::report_on<Params, kernel>("the faulty product", {1, kTile}, sizeof(Storage),
                                        {out, static_cast<Fault>(fault)});
}
