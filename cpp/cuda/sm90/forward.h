// The Hopper forward kernel and its launch.
#pragma once

#include "cuda/launch_context.h"
#include "cuda/sm90/forward_consumer.h"
#include "cuda/sm90/forward_producer.h"
#include "cuda/sm90/specialised_block.h"

namespace jax_attn::sm90 {

template <class Element, class Tiles>
__global__ void __launch_bounds__(ForwardRoles<Tiles>::kThreads, 1)
    forward_kernel(const __grid_constant__ ForwardParams params) {
  run_specialised_block<ForwardRoles<Tiles>, ForwardProducer<Element, Tiles>,
                        ForwardConsumer<Element, Tiles>>(params);
}

// A section is as many heads as keep their keys and values in L2.
inline Schedule forward_schedule(const Problem& problem, int query_tile, int64_t cache_bytes) {
  const int tiles = ceil_div(problem.queries, query_tile);
  cuda::checked_work_count(int64_t{problem.batch} * problem.query_heads * tiles);
  const int64_t head_bytes =
      int64_t{problem.keys} * (problem.head_size + problem.value_head_size) * kElementBytes;
  const int64_t key_heads_that_fit = greater<int64_t>(cache_bytes / head_bytes, 1);
  return Schedule::make(problem.batch, problem.query_heads, tiles,
                        key_heads_that_fit * problem.group_size(),
                        last_rows_see_more(problem.static_visibility(), true));
}

template <class Element, class Tiles>
void launch_forward(const Problem& problem, const ForwardBuffers& buffers,
                    cuda::LaunchContext context) {
  const Schedule schedule =
      forward_schedule(problem, Tiles::kQueryTile, context.device.l2_bytes * context.l2_share);
  const cuda::Grid grid =
      persistent_grid<ForwardRoles<Tiles>, ForwardStorage<Element, Tiles>>(schedule,
                                                                             context.device);
  int* claimed = nullptr;
  if (schedule.size() > grid.blocks) {
    claimed = context.workspace.take<int>(1);
    cuda::fill_with_zeros(claimed, sizeof(int), context.stream);
  }
  const ForwardParams params{
      .query = cuda::make_tensor_map(buffers.query, problem.query_layout(), Tiles::kQueryTile),
      .key = cuda::make_tensor_map(buffers.key, problem.key_layout(), Tiles::kKeyTile),
      .value = cuda::make_tensor_map(buffers.value, problem.value_layout(), Tiles::kKeyTile),
      .problem = problem,
      .work = {schedule, claimed},
      .out = buffers.out,
      .lse = buffers.lse};
  cuda::launch("the sm90 forward kernel", forward_kernel<Element, Tiles>, grid, context.stream,
               params);
}

}  // namespace jax_attn::sm90
