// A small pipelined product, and the faults that can be planted in it.
//
//   out (64 x 64) = the sum over steps of a[step] * b[step]', with b copied through the registers
#include "cuda/device/sm90/matmul.h"
#include "cuda/device/tma/pipeline.h"
#include "cuda/device/warp/global_rows.h"
#include "machine/device.h"
#include "machine/launching.h"

using namespace jax_attn;
using namespace jax_attn::sm90;

namespace {

constexpr int kSize = 64;
constexpr int kSteps = 4;
constexpr Layout kInputLayout{1, kSteps * kSize, 1, kSize};
constexpr Layout kOutLayout{1, kSize, 1, kSize};

using Tile = SharedTile<BFloat16, kSize, kSize>;

// In the order of FAULTS in test_faults.py.
enum class Fault {
  kNone,
  kNoWaitForCopy,
  kNoWaitForProduct,
  kEarlyRelease,
  kWrongDescriptorSwizzle,
  kWrongStoreSwizzle,
  kTooFewBytes,
  kTooManyBytes,
  kStorePastEnd,
  kPlainStorePastEnd,
  kStorePastSharedMemory,
  kNoProxyFence,
  kNoProxyFenceAfterLoads,
  kNoBarrier,
  kDivergence,
  kUnwrittenSharedMemory,
};

struct Params {
  TensorMap a;
  TensorMap b;
  BFloat16* out;
  Fault fault;
};

struct Storage {
  Tile a;
  Tile b;
  Tile b_transposed;
  Pipeline<1> pipeline;
};

void produce(const Params& params, Storage& shared) {
  const int bytes = Tile::kBytes * (params.fault == Fault::kTooFewBytes    ? 1
                                    : params.fault == Fault::kTooManyBytes ? 3
                                                                           : 2);
  for (int step = 0; step < kSteps; ++step) {
    params.fault == Fault::kNoProxyFenceAfterLoads ? shared.pipeline.acquire(step)
                                                   : shared.pipeline.acquire_after_loads(step);
    ptx::Mbarrier& barrier = shared.pipeline.publish_copies(step, bytes);
    shared.a.load(params.a, {0, 0, step * kSize}, barrier);
    shared.b.load(params.b, {0, 0, step * kSize}, barrier);
  }
}

void transpose_b(Fault fault, Storage& shared) {
  Operand<BFloat16, kSize> b;
  load(b, shared.b, 0);
  if (fault == Fault::kWrongStoreSwizzle) {
    for (int step = 0; step < b.kSteps; ++step) {
      const int row = step * kStepDepth + warp::lane() / 16 * 8 + warp::lane() % 8;
      const int column = warp_first_row() + (warp::lane() & 8);
      ptx::store_matrices_transposed(
          shared.b_transposed.chunk_address(0, 0) + row * kPanelRowBytes + column * kElementBytes,
          b.registers[step]);
    }
  } else if (fault != Fault::kUnwrittenSharedMemory) {
    store_transposed(b, shared.b_transposed, fault == Fault::kStorePastSharedMemory ? 16 : 0, 0);
  }
  if (fault != Fault::kNoProxyFence) ptx::fence_async_proxy();
  if (fault != Fault::kNoBarrier) ptx::named_barrier_sync(1, kWarpgroupThreads);
}

void multiply(Fault fault, Storage& shared, Accumulator<kSize>& sums) {
  const uint64_t swizzle_flip = fault == Fault::kWrongDescriptorSwizzle ? uint64_t{3} << 62 : 0;
  ptx::wgmma_fence();
  for (int depth = 0; depth < kSize; depth += kStepDepth) {
    ptx::wgmma<BFloat16, false, true>(sums.values, shared.a.rows().descriptor(depth) ^ swizzle_flip,
                                      shared.b_transposed.columns().descriptor(depth), true);
  }
  ptx::wgmma_commit();
}

void consume(const Params& params, Storage& shared) {
  const Fault fault = params.fault;
  Accumulator<kSize> sums;
  sums.clear();
  for (int step = 0; step < kSteps; ++step) {
    if (fault != Fault::kNoWaitForCopy) shared.pipeline.wait(step);
    transpose_b(fault, shared);
    multiply(fault, shared, sums);
    if (fault == Fault::kEarlyRelease) shared.pipeline.release(step);
    if (fault != Fault::kNoWaitForProduct || step < kSteps - 1) finish_products<0>(sums);
    if (fault != Fault::kEarlyRelease) shared.pipeline.release(step);
  }
  if (fault == Fault::kDivergence && warp::lane() == 7) ptx::sync_warp();
  if (fault == Fault::kPlainStorePastEnd) params.out[kOutLayout.size()] = {};
  const int shift = fault == Fault::kStorePastEnd ? kChunkColumns : 0;
  const auto out = warp::GlobalRows<BFloat16>::of(params.out + shift, kOutLayout, 0, 0, {0, kSize});
  store(out.from(warp_first_row()), sums);
}

__global__ void kernel(const __grid_constant__ Params params) {
  Storage& shared = ptx::shared_storage<Storage>();
  if (ptx::thread_index() == 0) shared.pipeline.initialise(kWarpgroupWarps);
  ptx::sync_block();
  if (warpgroup_index() == 1) {
    consume(params, shared);
  } else if (ptx::thread_index() == 0) {
    produce(params, shared);
  }
}

}  // namespace

// Returns the simulator's report, which is empty if it found nothing.
extern "C" [[gnu::visibility("default")]] const char* run_faulty_kernel(int fault, const void* a,
                                                                        const void* b, void* out) {
  sim::DeviceCall call;
  call.add_input("a", a, kInputLayout.size() * kElementBytes);
  call.add_input("b", b, kInputLayout.size() * kElementBytes);
  call.add_output("out", out, kOutLayout.size() * kElementBytes);
  cuda::DeviceStream stream(nullptr, 0);
  return sim::report_on<Params, kernel>(
      "the faulty kernel", {1, 2 * kWarpgroupThreads}, sizeof(Storage),
      {stream.encode({a, kInputLayout, kSize}), stream.encode({b, kInputLayout, kSize}),
       static_cast<BFloat16*>(out), static_cast<Fault>(fault)});
}
