#include "cuda/passes/planning.h"
#include "cuda/passes/planning_kernels.h"

namespace jax_attn::cuda {
namespace {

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
  checked_work_count(int64_t{problem.batch} * heads * slots);

  const bool batch_first = shares_large_bias(problem, device);
  const int64_t bytes = problem.length(other(side)) * request.token_bytes * request.heads_per_item;
  int64_t fitting = greater<int64_t>(section_bytes(device) / bytes, 1);
  if (side == Side::kQueries && !batch_first) fitting *= problem.group_size();

  // Blocks finish together only if the last section outlasts its own longest tile.
  const Visibility band = side == Side::kQueries ? problem.static_visibility()
                                                 : problem.static_visibility().transposed();
  const bool is_even = last_rows_see_more(band, true) != last_rows_see_more(band, false);
  const int last_heads =
      is_even || problem.is_packed()
          ? 1
          : greater(1, ceil_div(kLastSectionWaves * device.multiprocessors, slots));
  Schedule schedule = Schedule::make(problem.batch, heads, slots, fitting,
                                     last_rows_see_more(band, side == Side::kQueries), last_heads);
  schedule.batch_first = batch_first;
  return schedule;
}

bool differs_between_entries(const Problem& problem) {
  return problem.is_packed() || problem.query_segments || problem.query_lengths ||
         problem.key_lengths || problem.bands || (problem.mask && problem.mask.shape.batch > 1);
}

void fill_map(PlanningParams& params, LaunchContext& context) {
  const Problem& problem = params.problem;
  gpu::DeviceTables& tables = params.work.tables;
  const int64_t rows = int64_t{tables.batch} * tables.heads * params.work.schedule.tiles;
  params.streamed_tiles = ceil_div(problem.length(other(params.shape.side)), params.shape.streamed);
  tables.row_words = ceil_div(params.streamed_tiles, kWordBits);
  tables.map = context.workspace.take<gpu::MapWord>(rows * tables.row_words);
  tables.steps = context.workspace.take<int>(rows);

  if (problem.query_segments) {
    const int64_t tiles = int64_t{problem.batch} * params.summaries_per_entry();
    params.summaries = context.workspace.take<SegmentSummary>(tiles);
    launch("the kernel that summarises segment ids", summary_kernel,
           {checked_work_count(ceil_div<int64_t>(tiles, kSummaryWarps)),
            kSummaryWarps * warp::kThreads},
           context.stream, params);
  }
  launch("the kernel that maps the tiles", map_kernel,
         {checked_work_count(rows * tables.row_words),
          (problem.mask ? kMaskWarps : 1) * warp::kThreads, sizeof(MapStorage)},
         context.stream, params);
}

void fill_order(PlanningParams& params, LaunchContext& context) {
  gpu::DeviceTables& tables = params.work.tables;
  const int64_t planes = int64_t{tables.batch} * tables.heads;
  tables.order = context.workspace.take<TilePlace>(planes * params.work.schedule.tiles);
  params.work.schedule.last_tile_first = false;
  launch("the kernel that orders the tiles", order_kernel,
         {checked_work_count(planes * params.windows()), kOrderWindow, sizeof(OrderStorage)},
         context.stream, params);
}

}  // namespace

gpu::WorkList plan_work(const Problem& problem, WorkRequest request, LaunchContext& context) {
  // A map is of the sequence's tiles, and so are the aligned loads of a bias.
  const bool needs_grid = problem.has_pattern() || problem.bias;
  const gpu::WorkList work{.schedule = make_schedule(problem, request, context.device),
                           .heads_per_item = request.heads_per_item,
                           .anchor = needs_grid ? gpu::Anchor::kSequence : request.anchor,
                           .tables = {}};
  if (!problem.has_pattern() && !problem.is_packed()) return work;

  PlanningParams params{problem, work, request.shape};
  params.work.tables.batch = differs_between_entries(problem) ? problem.batch : 1;
  params.work.tables.heads = problem.mask ? problem.mask.shape.heads : 1;
  if (problem.has_pattern()) fill_map(params, context);
  fill_order(params, context);
  return params.work;
}

}  // namespace jax_attn::cuda
