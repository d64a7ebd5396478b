// Gathers what the softmax's gradient needs of each query.
#pragma once

#include "core/centring.h"
#include "core/slots.h"
#include "cuda/device/passes/beside_centres.h"
#include "cuda/device/passes/config.h"
#include "cuda/device/warp/chunks.h"
#include "cuda/device/warp/lanes.h"

namespace jax_attn::passes {

// A quad takes one row. Neighbouring blocks take neighbouring heads, as memory has them.
template <class Element>
JAX_ATTN_DEVICE void run_kernel(GatherStatistics<Element>, const StatisticsParams& params) {
  constexpr int kChunk = warp::kChunkElements<Element>;
  start_beside_centres(params.buffers);
  const Problem& problem = params.problem;
  const int head = ptx::block_index() % problem.query_heads;
  const int slot = ptx::block_index() / problem.query_heads % params.slots;
  const int batch = ptx::block_index() / problem.query_heads / params.slots;
  const HeldTile tile = TileSlots{problem, Side::kQueries, kStatisticsRows}.tile_in(batch, slot);
  const int query = tile.rows.begin + ptx::thread_index() / warp::kQuadLanes;

  float dot = 0.0f;
  if (tile.sequence.visibility.live_rows().contains(query)) {
    const int64_t row =
        problem.out_layout().offset(batch, tile.sequence.queries.begin + query, head);
#pragma unroll 4
    for (int column = warp::lane_in_quad() * kChunk; column < problem.value_head_size;
         column += warp::kQuadLanes * kChunk) {
      dot += warp::dot<Element>(warp::load_chunk<Element>(params.buffers.out, row + column),
                                warp::load_chunk<Element>(params.buffers.d_out, row + column));
    }
  }
  dot = warp::quad_sum(dot);
  if (warp::lane_in_quad() == 0 && Interval{0, tile.sequence.queries.size()}.contains(query)) {
    const int64_t row = problem.row_offset(tile.sequence, head) + query;
    const RowStatistics statistics =
        RowStatistics::before_dot(params.buffers, row).with_dot(dot, params.buffers.gain(batch));
    params.arrays.store(row, statistics);
    CentredRow(problem, params.buffers, tile.sequence, head, query).start_sums(statistics);
  }
  outlast_centres();
}

}  // namespace jax_attn::passes
