// The Hopper forward kernel, its choice of tiles and its launch.
#include "cuda/sm90/attention.h"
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

namespace {

int64_t count_items(const Problem& problem, int query_tile) {
  return int64_t{problem.batch} * problem.query_heads * ceil_div(problem.queries, query_tile);
}

// A section is as many heads as keep their keys and values in L2.
Schedule make_schedule(const Problem& problem, int query_tile, const cuda::Device& device) {
  cuda::checked_work_count(count_items(problem, query_tile));
  const int64_t head_bytes =
      int64_t{problem.keys} * (problem.head_size + problem.value_head_size) * kElementBytes;
  const int64_t key_heads = greater<int64_t>(section_bytes(device) / head_bytes, 1);
  return Schedule::make(problem.batch, problem.query_heads, ceil_div(problem.queries, query_tile),
                        key_heads * problem.group_size(),
                        last_rows_see_more(problem.static_visibility(), true));
}

template <class Element, class Tiles>
void launch(const Problem& problem, const ForwardBuffers& buffers, cuda::LaunchContext context) {
  const Schedule schedule = make_schedule(problem, Tiles::kQueryTile, context.device);
  const cuda::Grid grid = persistent_grid<ForwardRoles<Tiles>, ForwardStorage<Element, Tiles>>(
      schedule, context.device);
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

// The rows, real or not, that the busiest multiprocessor computes.
int64_t rows_in_series(const Problem& problem, int query_tile, const cuda::Device& device) {
  return ceil_div<int64_t>(count_items(problem, query_tile), device.multiprocessors) * query_tile;
}

bool suits_short_tiles(const Problem& problem, const cuda::Device& device) {
  return rows_in_series(problem, Forward64Short::kQueryTile, device) * Forward64Short::kCostPerRow <
         rows_in_series(problem, Forward64::kQueryTile, device);
}

// A head smaller than its tile is filled with zeros as TMA loads it.
template <class Element>
auto choose_launcher(const Problem& problem, const cuda::Device& device) {
  if (problem.widest_head() > Forward128::kHeadSize) return &launch<Element, Forward256>;
  if (problem.widest_head() > Forward64::kHeadSize) return &launch<Element, Forward128>;
  if (suits_short_tiles(problem, device)) return &launch<Element, Forward64Short>;
  return &launch<Element, Forward64>;
}

}  // namespace

void forward(const Problem& problem, const ForwardBuffers& buffers, cuda::LaunchContext context) {
  const auto launcher = problem.element_type == ElementType::kBFloat16
                            ? choose_launcher<BFloat16>(problem, context.device)
                            : choose_launcher<Float16>(problem, context.device);
  launcher(problem, buffers, context);
}

}  // namespace jax_attn::sm90
