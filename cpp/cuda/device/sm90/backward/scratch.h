// How a main kernel uses the scratch data of params.h: it stages statistics, and adds to dQ.
#pragma once

#include <cstdint>

#include "cuda/device/ptx/tma.h"
#include "cuda/device/sm90/backward/params.h"
#include "cuda/device/sm90/register_tile.h"

namespace jax_attn::sm90 {

// A copy of the statistics of one tile of queries. Those of a ragged tile begin with groups that do
// not exist, and are filled in by the thread that starts it.
template <class Statistics, int kGroups>
class StatisticsCopy {
 public:
  // `source` is the sequence's first group.
  JAX_ATTN_DEVICE StatisticsCopy(Statistics (&stage)[kGroups], const Statistics* source,
                                 int first_query) {
    const int first_group = RowGroups<Statistics::kQueries>::from(first_query);
    const int absent = greater(-first_group, 0);
#pragma unroll 1
    for (int group = 0; group < absent; ++group) {
#pragma unroll
      for (int i = 0; i < Statistics::kQueries; ++i) stage[group].set(i, {});
    }
    target_ = ptx::shared_address(&stage[absent]), source_ = source + (first_group + absent);
    bytes_ = (kGroups - absent) * sizeof(Statistics);
  }

  JAX_ATTN_DEVICE int bytes() const { return bytes_; }
  JAX_ATTN_DEVICE void start(ptx::Mbarrier& barrier) const {
    ptx::bulk_load(target_, source_, bytes_, barrier);
  }

 private:
  uint32_t target_;
  const Statistics* source_;
  int bytes_;
};

// Adds a warpgroup's 64 channels of dQ, transposed, for the queries from `offset` within a tile.
//
// It adds straight from registers. A TMA reduction is slower, as its buffer leaves the queries
// only two stages.
template <class Scratch, int kQueries>
JAX_ATTN_DEVICE void add_query_sums(const Scratch& scratch, const Accumulator<kQueries>& sums,
                                    int first_pair, int first_query, int offset, int first_channel,
                                    bool may_be_ragged) {
  constexpr int kVectorQueries = 8;
  const int quad = warp::quad();
  const int plane = scratch.plane_of(first_channel + warp_first_row(), quad);
  const int pair = scratch.pairs.from(first_query) + offset / 2 + warp::lane_in_quad();
  const auto add = [&](int origin, auto pairs_on) {
    float4* const first = scratch.vector(plane + first_pair + origin, quad);
#pragma unroll
    for (int vector = 0; vector < kQueries / kVectorQueries; ++vector) {
      const uint32_t on = pairs_on(vector * kVectorQueries / 2);
      const float* const values = sums.values + 4 * vector;
      ptx::reduce_add(first + uint64_t{on} * QueryGradientSector::kVectors,
                      float4{values[0], values[1], values[2], values[3]});
    }
  };
  // The queries that a ragged tile lacks add their zeros to the first. To work out each address
  // like that in every tile would cost up to 10%, and a condition on each reduction more.
  if (may_be_ragged) [[unlikely]] {
    add(0, [&](int on) { return greater(pair + on, 0); });
  } else {
    add(pair, [](int on) { return on; });
  }
}

}  // namespace jax_attn::sm90
