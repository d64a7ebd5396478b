// What takes the epilogue's place where a block has all the keys of a head; see WithWholeHeads.
#pragma once

#include "cuda/device/sm90/backward/query_sums.h"

namespace jax_attn::sm90 {

// Writes dQ of one query head, by both consumers. All their additions to it must be in the past.
template <class Element, class Tiles>
JAX_ATTN_DEVICE void finish_head(const BackwardParams<Tiles>& params, const gpu::Task& task,
                                 int member) {
  using SumTile = QuerySumTile<Element, ScratchFor<Tiles>>;
  static_assert(BackwardRoles::kConsumers * kWarpgroupThreads == kPassThreads);
  constexpr int kTile = Tiles::kStreamed, kTilesAtOnce = 2;

  const Problem& problem = params.problem;
  const BackwardBuffers& buffers = params.buffers;
  const Sequence& sequence = task.sequence;
  const Visibility keys = sequence.with_rows(Side::kKeys);
  const Interval summed = keys.seen_by_any(keys.live_rows());
  const int head = task.head + member;
  const int first_pair = params.scratch.first_pair_of_block(problem, ptx::block_index(), member);
  const float factor = buffers.query_gradient_factor(problem, sequence.batch);
  const auto target = warp::GlobalRows<Element>::of(buffers.d_query, problem.query_layout(),
                                                    sequence.batch, head, sequence.queries);

  // The keys were centred, so only a row whose dS should not sum to zero has a correction.
  const bool is_corrected = buffers.centring && (buffers.d_lse || problem.sinks);
#pragma unroll 1
  for (int first = Tiling{keys.columns, kTile}.start(0); first < sequence.queries.size();
       first += kTilesAtOnce * kTile) {
    SumTile sums[kTilesAtOnce];
#pragma unroll
    for (int i = 0; i < kTilesAtOnce; ++i) {
      const Interval tile = Interval::of_size(first + i * kTile, kTile);
      sums[i].load(params.scratch, first_pair + params.scratch.pairs.from(tile.begin),
                   tile.intersect(summed).empty() ? kTile : 0);
    }
#pragma unroll
    for (int i = 0; i < kTilesAtOnce; ++i) {
      const int first_query = first + i * kTile;
      const auto correction = [&](int row) {
        return Correction<Element>::of({problem, buffers, sequence, head, first_query + row});
      };
      const auto none = [](int) { return Correction<Element>{}; };
      is_corrected&& first_query < keys.columns
          ? sums[i].store(target.from(first_query), factor, correction)
          : sums[i].store(target.from(first_query), factor, none);
    }
  }
}

}  // namespace jax_attn::sm90
