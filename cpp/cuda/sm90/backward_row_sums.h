// The warps of a backward block that sum the rows of dS, for core/centring.h.
//
// The consumers hold a query's dS in many threads, and have neither registers nor time to spare.
// But they write it to shared memory for dQ, where a query is a row, and the producer's warpgroup
// has idle warps to read it there.
#pragma once

#include <cstdint>
#ifndef VARIANT
#define VARIANT 1
#endif

#include "cuda/ptx/mma.h"
#include "cuda/sm90/backward_block.h"

namespace jax_attn::sm90 {

template <class Element, class Tiles>
class RowSummingWarp {
 public:
  using Storage = BackwardStorage<Element, Tiles>;
  static constexpr int kWarps = kSummingWarps<Tiles>;

  JAX_ATTN_DEVICE RowSummingWarp(const BackwardParams<Tiles>& params, Storage& shared, int index)
      : params_(params), shared_(shared), index_(index) {}

  JAX_ATTN_DEVICE void run() {
    uint32_t step = 0;
    for (uint32_t item = 0; shared_.queue.has(item); ++item) {
      const gpu::Plan& plan = shared_.queue[item];
#pragma unroll 1
      for (const uint32_t end = step + ptx::uniform(plan.steps); step != end; ++step) {
        shared_.pipeline.wait(step);
        const BackwardStep own = ptx::load_shared(&shared_.steps[shared_.pipeline.stage(step)]);
        shared_.pipeline.release(step);
        shared_.exchange.announce(step);
        shared_.exchange.await(step);
        if (float* const sums = params_.buffers.centring.row_sums) {
          add_rows(shared_.d_scores[Exchange::buffer(step)],
                   sums + params_.problem.row_offset(plan.sequence, own.head), own.place.first);
        }
      }
      shared_.queue.pop(item);
    }
  }

 private:
#if VARIANT == 0
  JAX_ATTN_DEVICE void add_rows(const typename Storage::ScoreTile& tile, float* sums,
                                int first_query) const {}
#elif VARIANT == 1
  JAX_ATTN_DEVICE void add_rows(const typename Storage::ScoreTile& tile, float* sums,
                                int first_query) const {
#pragma unroll 1
    for (int row = index_ * warp::kThreads + warp::lane(); row < Tiles::kStreamed;
         row += kWarps * warp::kThreads) {
      float chains[2] = {};
#pragma unroll 2
      for (int key = 0; key < Tiles::kHeld; key += kChunkColumns) {
        const uint4 chunk = tile.read_chunk(row, key);
        const uint32_t words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
        for (int i = 0; i < kChunkColumns; ++i) chains[i % 2] += warp::unpack<Element>(words, i);
      }
      if (first_query + row >= 0) ptx::reduce_add(sums + first_query + row, chains[0] + chains[1]);
    }
  }
#else
  // A product with a matrix of ones takes an eighth of the instructions that additions would.
  JAX_ATTN_DEVICE void add_rows(const typename Storage::ScoreTile& tile, float* sums,
                                int first_query) const {
    const uint32_t ones = ptx::pack<Element>(1.0f, 1.0f);
#pragma unroll 1
    for (int first = index_ * warp::kRows; first < Tiles::kStreamed;
         first += kWarps * warp::kRows) {
      float totals[4] = {};
#pragma unroll 2
      for (int key = 0; key < Tiles::kHeld; key += kStepDepth) {
        uint32_t pairs[4];
        ptx::load_matrices(pairs, tile.chunk_address(first + warp::lane() % 16,
                                                     key + warp::lane() / 16 * kChunkColumns));
        ptx::mma<Element>(totals, pairs, ones, ones);
      }
      const int row = warp::lane_in_quad(), query = first_query + first + warp::fragment_row(row);
      if (row < warp::kThreadRows && query >= 0)
        ptx::reduce_add(sums + query, row == 0 ? totals[0] : totals[2]);
    }
  }
#endif

  const BackwardParams<Tiles>& params_;
  Storage& shared_;
  const int index_;
};

}  // namespace jax_attn::sm90
