#include "cuda/passes/tile_lists.h"
#include "cuda/ptx/memory.h"
#include "cuda/warp/lanes.h"

namespace jax_attn::cuda {

constexpr int kMostListWarps = 16;

// In a round, each warp tests so many words of 32 tiles, whose loads then overlap.
constexpr int kWarpWords = 4;

struct ListParams {
  Problem problem;
  Jobs jobs;
  int warps;
};

struct ListStorage {
  int counts[kMostListWarps];
};

// A block lists one job's tiles, in their order.
__global__ void __launch_bounds__(kMostListWarps* warp::kThreads, 1)
    list_kernel(const __grid_constant__ ListParams params) {
  constexpr int kWarpTiles = kWarpWords * kWordBits;
  ListStorage& shared = ptx::shared_storage<ListStorage>();
  const Job job = params.jobs.in_band(params.problem, ptx::block_index());
  const Interval candidates = job.tiles_in_band();
  int* const list = params.jobs.list_of(ptx::block_index());
  const int own_warp = warp::index(), lane = warp::lane();

  int listed = 0;
  for (int first = candidates.begin; first < candidates.end; first += params.warps * kWarpTiles) {
    const auto tile = [&](int word) {
      return first + own_warp * kWarpTiles + word * kWordBits + lane;
    };
    uint32_t words[kWarpWords];
    int count = 0;
#pragma unroll
    for (int i = 0; i < kWarpWords; ++i) {
      words[i] =
          ptx::ballot(tile(i) < candidates.end && shows_anything(params.problem, job, tile(i)));
      count += count_ones(words[i]);
    }
    if (lane == 0) shared.counts[own_warp] = count;
    ptx::sync_block();

    int place = 0;
    for (int i = 0; i < params.warps; ++i) {
      if (i == own_warp) place = listed;
      listed += shared.counts[i];
    }
#pragma unroll
    for (int i = 0; i < kWarpWords; ++i) {
      if (words[i] >> lane & 1) list[place + count_ones(words[i] & low_bits(lane))] = tile(i);
      place += count_ones(words[i]);
    }
    ptx::sync_block();
  }
  if (ptx::thread_index() == 0) params.jobs.tile_counts[ptx::block_index()] = listed;
}

void list_tiles(const Problem& problem, const Jobs& jobs, cudaStream_t stream) {
  const int warps = lesser(ceil_div(jobs.list_size, kWarpWords * kWordBits), kMostListWarps);
  launch("the kernel that lists the tiles of keys", list_kernel,
         {jobs.count, warps * warp::kThreads, sizeof(ListStorage)}, stream,
         ListParams{problem, jobs, warps});
}

}  // namespace jax_attn::cuda
