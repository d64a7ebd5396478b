// The Hopper backward kernel and its launch.
#pragma once

#include "cuda/launch_context.h"
#include "cuda/sm90/backward_consumer.h"
#include "cuda/sm90/backward_passes.h"
#include "cuda/sm90/backward_producer.h"
#include "cuda/sm90/specialised_block.h"

namespace jax_attn::sm90 {

template <class Element, class Tiles>
__global__ void __launch_bounds__(BackwardRoles::kThreads, 1)
    backward_kernel(const __grid_constant__ BackwardParams<Tiles> params) {
  run_specialised_block<BackwardRoles, BackwardProducer<Element, Tiles>,
                        BackwardConsumer<Element, Tiles>>(params);
}

template <class Element>
void launch_rounding(const float* source, void* target, Layout layout, cudaStream_t stream) {
  const int64_t chunks = layout.size() / kChunkColumns;
  const int blocks = cuda::checked_work_count(ceil_div<int64_t>(chunks, kPassThreads));
  cuda::launch("the kernel that rounds dK and dV", rounding_kernel<Element>, {blocks, kPassThreads},
               stream, RoundingParams{source, target, chunks});
}

template <class Element, class Tiles>
void launch_backward(const Problem& problem, const BackwardBuffers& buffers,
                     cuda::LaunchContext context) {
  const int64_t all_heads = int64_t{problem.batch} * problem.query_heads;
  const int64_t scratch_tiles = all_heads * ceil_div(problem.queries, Tiles::kQueryTile);
  BackwardScratch<Tiles> scratch{};
  scratch.claimed = context.workspace.take<int>(1);
  scratch.statistics = context.workspace.take<RowStatistics<Tiles::kQueryTile>>(scratch_tiles);
  scratch.query_gradient = context.workspace.take<QueryGradientTile<Tiles>>(scratch_tiles);

  const int heads_per_item = context.x_heads ? context.x_heads : problem.group_size();
  if (heads_per_item < problem.group_size()) {
    const int64_t floats = problem.key_layout().size() + problem.value_layout().size();
    scratch.key_gradient = context.workspace.take<float>(floats);
    scratch.value_gradient = scratch.key_gradient + problem.key_layout().size();
    cuda::fill_with_zeros(scratch.key_gradient, floats * sizeof(float), context.stream);
  }

  const int query_tiles = tiles_to_cover(problem.queries, Tiles::kQueryTile, problem.query_lengths);
  const PassParams<Tiles> pass{problem, buffers, scratch, query_tiles};
  const int pass_blocks = cuda::checked_work_count(all_heads * query_tiles);
  cuda::launch("the sm90 backward prologue", backward_prologue_kernel<Element, Tiles>,
               {pass_blocks, kPassThreads}, context.stream, pass);

  const int key_tiles = tiles_to_cover(problem.keys, Tiles::kKeyTile, problem.key_lengths);
  cuda::checked_work_count(all_heads * key_tiles);
  const int64_t item_bytes = int64_t{problem.queries} * heads_per_item * Tiles::kHeadSize *
                             (2 * kElementBytes + sizeof(float));
  const Schedule schedule = Schedule::make(
      problem.batch, problem.query_heads / heads_per_item, key_tiles,
      context.device.l2_bytes * context.l2_share / item_bytes,
      last_rows_see_more(problem.static_visibility().transposed(), false));
  const BackwardParams<Tiles> params{
      .query = cuda::make_tensor_map(buffers.query, problem.query_layout(), Tiles::kQueryTile),
      .key = cuda::make_tensor_map(buffers.key, problem.key_layout(), Tiles::kKeyTile),
      .value = cuda::make_tensor_map(buffers.value, problem.value_layout(), Tiles::kKeyTile),
      .d_out = cuda::make_tensor_map(buffers.d_out, problem.out_layout(), Tiles::kQueryTile),
      .problem = problem,
      .work = {schedule, scratch.claimed},
      .heads_per_item = heads_per_item,
      .scratch = scratch,
      .d_key = buffers.d_key,
      .d_value = buffers.d_value};
  cuda::launch("the sm90 backward kernel", backward_kernel<Element, Tiles>,
               persistent_grid<BackwardRoles, BackwardStorage<Element, Tiles>>(schedule,
                                                                                context.device),
               context.stream, params);

  cuda::launch("the kernel that finishes dQ", query_gradient_kernel<Element, Tiles>,
               {pass_blocks, kPassThreads, sizeof(QueryGradientStaging<Element, Tiles>)},
               context.stream, pass);
  if (scratch.key_gradient) {
    launch_rounding<Element>(scratch.key_gradient, buffers.d_key, problem.key_layout(),
                             context.stream);
    launch_rounding<Element>(scratch.value_gradient, buffers.d_value, problem.value_layout(),
                             context.stream);
  }
}

}  // namespace jax_attn::sm90
