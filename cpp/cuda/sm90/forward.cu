// The Hopper forward kernel, its choice of tiles and its launch.
#include "cuda/passes/planning.h"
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

template <class Element, class Tiles>
void launch(const Problem& problem, const ForwardBuffers& buffers, cuda::LaunchContext context) {
  const int token_bytes = (problem.head_size + problem.value_head_size) * kElementBytes;
  const WorkSource work = share_out(cuda::plan_work(problem, {shape_of<Tiles>(), token_bytes}, context), context);
  const auto map = [&](const void* data, Layout layout, int rows) {
    return cuda::make_tensor_map(data, layout, rows, problem.is_packed());
  };
  const ForwardParams params{.query = map(buffers.query, problem.query_layout(), Tiles::kHeld),
                             .key = map(buffers.key, problem.key_layout(), Tiles::kStreamed),
                             .value = map(buffers.value, problem.value_layout(), Tiles::kStreamed),
                             .problem = problem,
                             .buffers = buffers,
                             .work = work};
  cuda::launch("the sm90 forward kernel", forward_kernel<Element, Tiles>,
               persistent_grid<ForwardRoles<Tiles>, ForwardStorage<Element, Tiles>>(work, context.device),
               context.stream, params);
}

// The rows, real or not, that the busiest multiprocessor computes.
int64_t rows_in_series(const Problem& problem, int query_tile, const cuda::Device& device) {
  const int64_t items = int64_t{problem.batch} * problem.query_heads *
                        TileSlots{problem, Side::kQueries, query_tile}.live_count();
  return ceil_div<int64_t>(items, device.multiprocessors) * query_tile;
}

bool suits_short_tiles(const Problem& problem, const cuda::Device& device) {
  return rows_in_series(problem, Forward64Short::kHeld, device) * Forward64Short::kCostPerRow <
         rows_in_series(problem, Forward64::kHeld, device);
}

template <class Element, class Tiles>
auto with_features(const Problem& problem) {
  return problem.acts_on_single_scores() ? &launch<Element, General<Tiles>> : &launch<Element, Tiles>;
}

// A head smaller than its tile is filled with zeros as TMA loads it.
template <class Element>
auto choose_launcher(const Problem& problem, const cuda::Device& device) {
  if (fits<Forward64>(problem)) {
    // A third consumer leaves too few registers for the features.
    if (problem.acts_on_single_scores() || suits_short_tiles(problem, device)) {
      return with_features<Element, Forward64Short>(problem);
    }
    return &launch<Element, Forward64>;
  }
  if (fits<Forward128>(problem)) return with_features<Element, Forward128>(problem);
  if (fits<Forward192>(problem)) return with_features<Element, Forward192>(problem);
  return with_features<Element, Forward256>(problem);
}

}  // namespace

void forward(const Problem& problem, const ForwardBuffers& buffers, cuda::LaunchContext context) {
  const auto launcher = problem.element_type == ElementType::kBFloat16
                            ? choose_launcher<BFloat16>(problem, context.device)
                            : choose_launcher<Float16>(problem, context.device);
  launcher(problem, buffers, context);
}

}  // namespace jax_attn::sm90
