// For decoding with a mask or segment ids: lists the tiles of keys that each job has to visit.
#pragma once

#include "core/decoding.h"

namespace jax_attn::gpu {

inline constexpr int kMaxListWarps = 16;

// In a round, each warp tests so many tiles a lane, whose loads then overlap.
inline constexpr int kWarpWords = 4;

struct ListParams {
  Problem problem;
  Jobs jobs;
  int warps;

  JAX_ATTN_INLINE static ListParams of(const Problem& problem, const Jobs& jobs, int lanes) {
    return {problem, jobs,
            lesser(ceil_div(jobs.list_size, kWarpWords * lanes), int{kMaxListWarps})};
  }
};

struct ListStorage {
  int counts[kMaxListWarps];
};

// A block lists one job's tiles, in their order.
template <class Lanes>
JAX_ATTN_DEVICE void list_tiles(const ListParams& params, ListStorage& shared) {
  constexpr int kWarpTiles = kWarpWords * Lanes::kCount;
  const Job job = params.jobs.in_band(params.problem, Lanes::block());
  const Interval candidates = job.tiles_in_band();
  int* const list = params.jobs.list_of(Lanes::block());
  const int own_warp = Lanes::warp(), lane = Lanes::lane();

  int listed = 0;
  for (int first = candidates.begin; first < candidates.end; first += params.warps * kWarpTiles) {
    const auto tile = [&](int word) {
      return first + own_warp * kWarpTiles + word * Lanes::kCount + lane;
    };
    typename Lanes::Mask words[kWarpWords];
    int count = 0;
#pragma unroll
    for (int i = 0; i < kWarpWords; ++i) {
      words[i] =
          Lanes::ballot(tile(i) < candidates.end && shows_anything(params.problem, job, tile(i)));
      count += count_ones(words[i]);
    }
    if (lane == 0) shared.counts[own_warp] = count;
    Lanes::sync_block();

    int place = 0;
    for (int i = 0; i < params.warps; ++i) {
      if (i == own_warp) place = listed;
      listed += shared.counts[i];
    }
#pragma unroll
    for (int i = 0; i < kWarpWords; ++i) {
      if (words[i] >> lane & 1) list[place + count_ones(words[i] & Lanes::below(lane))] = tile(i);
      place += count_ones(words[i]);
    }
    Lanes::sync_block();
  }
  if (Lanes::thread() == 0) params.jobs.tile_counts[Lanes::block()] = listed;
}

}  // namespace jax_attn::gpu
