#include "core/centring.h"
#include "core/slots.h"
#include "cuda/passes/row_statistics.h"
#include "cuda/warp/chunks.h"
#include "cuda/warp/lanes.h"

namespace jax_attn::cuda {

inline constexpr int kStatisticsRows = 64;
inline constexpr int kStatisticsThreads = kStatisticsRows * warp::kQuadLanes;

struct StatisticsParams {
  Problem problem;
  BackwardBuffers buffers;
  StatisticsArrays arrays;
  int slots;
};

// A quad takes one row. Neighbouring blocks take neighbouring heads, as memory has them.
template <class Element>
__global__ void __launch_bounds__(kStatisticsThreads)
    statistics_kernel(const __grid_constant__ StatisticsParams params) {
  constexpr int kChunk = warp::kChunkElements<Element>;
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
}

void gather_statistics(const Problem& problem, const BackwardBuffers& buffers,
                       StatisticsArrays arrays, cudaStream_t stream) {
  const int slots = TileSlots{problem, Side::kQueries, kStatisticsRows}.count();
  const int blocks = gpu::checked_work_count(int64_t{problem.batch} * problem.query_heads * slots);
  const auto kernel = with_element(
      problem.element_type, []<class Element>(Element) { return &statistics_kernel<Element>; });
  launch("the kernel that gathers the rows' statistics", kernel, {blocks, kStatisticsThreads},
         stream, StatisticsParams{problem, buffers, arrays, slots});
}

}  // namespace jax_attn::cuda
