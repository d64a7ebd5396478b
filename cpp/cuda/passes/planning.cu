#include "cuda/passes/lanes.h"
#include "cuda/passes/planning.h"
#include "cuda/ptx/memory.h"
#include "gpu/planning.h"

namespace jax_attn::cuda {

__global__ void __launch_bounds__(gpu::kSummaryWarps* Lanes::kCount)
    summary_kernel(const __grid_constant__ gpu::PlanningParams params) {
  gpu::summarise_segments<Lanes>(params);
}

__global__ void __launch_bounds__(Lanes::kCount)
    word_summary_kernel(const __grid_constant__ gpu::PlanningParams params) {
  gpu::summarise_words<Lanes>(params);
}

__global__ void __launch_bounds__(Lanes::kCount)
    segment_map_kernel(const __grid_constant__ gpu::PlanningParams params) {
  gpu::map_segments<Lanes>(params);
}

__global__ void __launch_bounds__(gpu::kMaskWarps* Lanes::kCount, 2)
    mask_map_kernel(const __grid_constant__ gpu::PlanningParams params) {
  gpu::map_mask<Lanes>(params, ptx::shared_storage<gpu::MapStorage>());
}

__global__ void __launch_bounds__(gpu::kOrderWindow)
    order_kernel(const __grid_constant__ gpu::PlanningParams params) {
  gpu::order_tiles<Lanes>(params, ptx::shared_storage<gpu::OrderStorage>());
}

namespace {

struct Passes {
  cudaStream_t stream;

  void summarise(int blocks, int warps, const gpu::PlanningParams& params) const {
    launch("the kernel that summarises segment ids", summary_kernel,
           {blocks, warps * Lanes::kCount}, stream, params);
  }
  void summarise_words(int blocks, const gpu::PlanningParams& params) const {
    launch("the kernel that summarises runs of tiles", word_summary_kernel, {blocks, Lanes::kCount},
           stream, params);
  }
  void map_segments(int blocks, const gpu::PlanningParams& params) const {
    launch("the kernel that maps the segments", segment_map_kernel, {blocks, Lanes::kCount}, stream,
           params);
  }
  void map_mask(int blocks, int warps, const gpu::PlanningParams& params) const {
    launch("the kernel that maps the mask", mask_map_kernel,
           {blocks, warps * Lanes::kCount, sizeof(gpu::MapStorage)}, stream, params);
  }
  void order(int blocks, int threads, const gpu::PlanningParams& params) const {
    launch("the kernel that orders the tiles", order_kernel,
           {blocks, threads, sizeof(gpu::OrderStorage)}, stream, params);
  }
};

constexpr int kLastSectionWaves = 2;

// What a section of the schedule may hold. L2 is two halves that each keep their own copy of what
// both read, and the streams that pass through once need room too.
int64_t section_bytes(const Device& device) { return device.l2_bytes / 4; }

// A smaller one stays in L2 anyway, where blocks that read the same of it at once would queue.
bool shares_large_bias(const Problem& problem, const Device& device) {
  const Broadcast& shape = problem.bias.shape;
  return problem.bias && shape.sharers > 1 &&
         double(shape.heads) * shape.rows * shape.columns > section_bytes(device) / 2;
}

// A section is as many heads as keep what they stream in L2.
Schedule make_schedule(const Problem& problem, const WorkRequest& request, const Device& device) {
  const Side side = request.shape.side;
  const int heads = problem.query_heads / request.heads_per_item;
  const int slots = TileSlots{problem, side, request.shape.held}.count();
  gpu::checked_work_count(int64_t{problem.batch} * heads * slots);

  const bool batch_first = shares_large_bias(problem, device);
  const bool streams_keys = side == Side::kQueries;
  const int64_t bytes = problem.length(other(side)) * request.token_bytes *
                        (streams_keys ? 1 : request.heads_per_item);
  int64_t fitting = greater<int64_t>(section_bytes(device) / bytes, 1);
  if (streams_keys && !batch_first) fitting *= problem.group_size() / request.heads_per_item;

  // Blocks finish together only if the last section outlasts its own longest tile.
  const Visibility band =
      streams_keys ? problem.static_visibility() : problem.static_visibility().transposed();
  const bool is_even = last_rows_see_more(band, true) != last_rows_see_more(band, false);
  const int wave = device.multiprocessors / request.blocks_per_item;
  const int last_heads =
      is_even || problem.is_packed() ? 1 : greater(1, ceil_div(kLastSectionWaves * wave, slots));
  Schedule schedule = Schedule::make(problem.batch, heads, slots, fitting,
                                     last_rows_see_more(band, streams_keys), last_heads);
  schedule.batch_first = batch_first;
  return schedule;
}

}  // namespace

gpu::WorkList plan_work(const Problem& problem, WorkRequest request, LaunchContext& context) {
  // A map is of the sequence's tiles, and so are the aligned loads of a bias.
  const bool needs_grid = problem.has_pattern() || problem.bias;
  const gpu::WorkList work{.schedule = make_schedule(problem, request, context.device),
                           .heads_per_item = request.heads_per_item,
                           .anchor = needs_grid ? gpu::Anchor::kSequence : request.anchor,
                           .tables = {}};
  return gpu::with_tables(problem, work, request.shape, context.workspace, Passes{context.stream});
}

}  // namespace jax_attn::cuda
