#include "cuda/host/launchers/passes.h"
#include "cuda/device/bias_gradient/config.h"
#include "cuda/host/launchers/launchers.h"
#include "cuda/host/launchers/variants.h"
#include "gpu/host/work_tables.h"

namespace jax_attn::cuda {

namespace {

// As gpu::with_tables asks for them.
struct TablePasses {
  const Context& context;

  void summarise(int blocks, const gpu::TableParams& params) const {
    context.launch<passes::SummariseSegments>(blocks, params);
  }

  void summarise_words(int blocks, const gpu::TableParams& params) const {
    context.launch<passes::SummariseWords>(blocks, params);
  }

  void map_segments(int blocks, const gpu::TableParams& params) const {
    context.launch<passes::MapSegments>(blocks, params);
  }

  void map_mask(int blocks, const gpu::TableParams& params) const {
    context.launch<passes::MapMask>(blocks, params);
  }

  void order(int blocks, const gpu::TableParams& params) const {
    context.launch<passes::OrderTiles>(blocks, params);
  }
};

// What a section of the schedule may hold. L2 is two halves that each keep their own copy of what
// both read, and the streams that pass through once need room too.
int64_t section_bytes(const Device& device) { return device.l2_bytes / 4; }

// A smaller one stays in L2 anyway, where blocks that read the same of it at once would queue.
bool shares_large_bias(const Problem& problem, const Device& device) {
  const Broadcast& shape = problem.bias.shape;
  return problem.bias && shape.sharers > 1 &&
         double(shape.heads) * shape.rows * shape.columns > section_bytes(device) / 2;
}

// With padding, a pattern or a pack of short sequences, a tile of keys may meet far fewer queries
// than the arrays' sizes suggest.
bool may_have_short_items(const Problem& problem) {
  constexpr int kLeastMeanKeys = 1024;  // of a pack's sequences
  const bool packs_short_sequences =
      problem.is_packed() && problem.keys < int64_t{kLeastMeanKeys} * problem.sequences_per_entry();
  return packs_short_sequences || problem.has_pattern() || problem.has_lengths_or_bands();
}

// A section is as many heads as keep what they stream in L2.
Schedule make_schedule(const Problem& problem, const WorkRequest& request, const Device& device) {
  const Side side = request.shape.side;
  const int heads = problem.query_heads / request.heads_per_item;
  const int slots = TileSlots{problem, side, request.shape.held}.count();
  gpu::checked_work_count(int64_t{problem.batch} * heads * slots);

  const bool batch_first = shares_large_bias(problem, device);
  const bool streams_keys = side == Side::kQueries;
  const Visibility band =
      streams_keys ? problem.static_visibility() : problem.static_visibility().transposed();
  const bool is_even = last_rows_see_more(band, true) != last_rows_see_more(band, false);

  // Equal tiles of queries need no sorting, so all that share their keys follow one another. In a
  // wide section, the queries and results that pass in between would push few keys out of L2.
  const bool is_unsorted =
      streams_keys && is_even && !problem.is_packed() && !problem.has_pattern() && !problem.bias;
  const int64_t bytes = problem.length(other(side)) * request.token_bytes *
                        (streams_keys ? 1 : request.heads_per_item);
  int64_t fitting = is_unsorted ? 1 : greater<int64_t>(section_bytes(device) / bytes, 1);
  if (streams_keys && !batch_first) fitting *= problem.group_size() / request.heads_per_item;

  // Blocks finish together only if the last section outlasts its own longest tile, which takes two
  // waves. But in so wide a section neighbours also start far apart. Blocks that drift gain more
  // from half of it, with pairs of heads before it to level the work.
  const bool drifts = !problem.is_packed() && share_lost_to_drift(problem, request) > 0;
  if (drifts) fitting = greater<int64_t>(fitting, 2);
  const int last_waves = drifts ? 1 : 2;
  const int wave = device.multiprocessors / request.blocks_per_item;
  const int tiles =
      problem.is_packed() ? ceil_div(problem.length(side), request.shape.held) : slots;
  const int last_heads =
      is_even && !problem.is_packed() ? 1 : greater(1, ceil_div(last_waves * wave, tiles));
  Schedule schedule = Schedule::make(problem.batch, heads, slots, fitting,
                                     last_rows_see_more(band, streams_keys), last_heads);
  schedule.batch_first = batch_first;
  return schedule;
}

int64_t key_sum_floats(const Problem& problem, const passes::KeySums& sums) {
  return sums.layout(problem.key_layout()).size() + sums.layout(problem.value_layout()).size();
}

}  // namespace

double share_lost_to_drift(const Problem& problem, const WorkRequest& request) {
  // What a block may lag on an H200. The device has no say, as a workspace depends on the answer,
  // and is planned without knowing its L2.
  constexpr double kLagBytesThatFit = 0.95e6;
  if (request.shape.side != Side::kKeys || may_have_short_items(problem)) return 0;
  const Visibility keys = problem.static_visibility().transposed();
  const int middle = keys.rows / 2;
  const bool is_uneven = keys.seen_by(middle - 1).size() != keys.seen_by(middle).size();
  if (!is_uneven) return 0;
  const int64_t lag_bytes = request.token_bytes * request.shape.held * request.heads_per_item;
  return greater(0.0, 1 - kLagBytesThatFit / lag_bytes);
}

gpu::WorkList make_work_list(const Problem& problem, WorkRequest request, Context& context) {
  // A map is of the sequence's tiles, and so are the aligned loads of a bias.
  const bool needs_grid = problem.has_pattern() || problem.bias;
  const gpu::WorkList work{.schedule = make_schedule(problem, request, context.device),
                           .heads_per_item = request.heads_per_item,
                           .anchor = needs_grid ? gpu::Anchor::kSequence : request.anchor,
                           .tables = {}};
  return gpu::with_tables(problem, work, request.shape, context.workspace, TablePasses{context});
}

passes::StatisticsArrays take_statistics(const Problem& problem, const BackwardBuffers& buffers,
                                         Context& context) {
  const int64_t rows = all_heads(problem) * problem.queries;
  return {context.workspace.take<float>(rows),
          buffers.delta ? buffers.delta : context.workspace.take<float>(rows)};
}

void find_key_centres(const Problem& problem, const BackwardBuffers& buffers,
                      const Context& context) {
  if (!buffers.centring) return;
  with_element(problem.element_type, [&]<class Element>(Element) {
    const gpu::CentreParams params{problem, buffers.key, buffers.centring};
    PerCall::serves(problem)
        ? context.launch<passes::FindCentres<Element, PerCall>>(CentreTile::count(problem), params)
        : context.launch<passes::FindCentres<Element>>(CentreTile::count(problem), params);
  });
}

passes::StatisticsArrays gather_statistics(const Problem& problem, const BackwardBuffers& buffers,
                                           Context& context) {
  const passes::StatisticsArrays statistics = take_statistics(problem, buffers, context);
  const int slots = TileSlots{problem, Side::kQueries, passes::kStatisticsRows}.count();
  with_element(problem.element_type, [&]<class Element>(Element) {
    context.launch<passes::GatherStatistics<Element>>(all_heads(problem) * slots,
                                                      {problem, buffers, statistics, slots});
  });
  return statistics;
}

passes::StatisticsArrays prepare_backward(const Problem& problem, const BackwardBuffers& buffers,
                                          Context& context) {
  find_key_centres(problem, buffers, context);
  return gather_statistics(problem, buffers, context);
}

passes::KeySums take_key_sums(const Problem& problem, Context& context, gpu::TailRows tail) {
  passes::KeySums sums{.tail = tail};
  const int64_t floats = key_sum_floats(problem, sums);
  sums.keys = context.cleared(context.workspace.take<float>(floats), floats);
  sums.values = sums.keys + sums.layout(problem.key_layout()).size();
  return sums;
}

void round_key_sums(const Problem& problem, const BackwardBuffers& buffers, passes::KeySums sums,
                    const Context& context) {
  if (!sums) return;
  with_narrow_element(problem.element_type, [&]<class Element>(Element) {
    using Kernel = passes::RoundKeySums<Element>;
    constexpr int64_t kBlockFloats = Kernel::kThreads * warp::kChunkElements<Element>;
    context.launch<Kernel>(ceil_div(key_sum_floats(problem, sums), kBlockFloats),
                           {problem, sums, buffers.d_key, buffers.d_value});
  });
}

void sum_further_gradients(const Problem& problem, const BackwardBuffers& buffers,
                           passes::StatisticsArrays statistics, const Context& context) {
  for (int i = 0; i < Function::kMaxCaptures; ++i) {
    const Capture& own = problem.score_function.captures[i];
    if (buffers.d_captures[i]) context.cleared(buffers.d_captures[i], own.elements(problem.batch));
  }
  if (buffers.has_capture_gradients()) {
    const bool is_wide = problem.widest_head() > kSm80Support.max_head_size;
    (is_wide ? sum_wide_capture_gradients : sum_capture_gradients)(problem, buffers, statistics,
                                                                   context);
  }
  if (!buffers.d_bias.data) return;
  with_arithmetic(problem, [&]<class Math>(Math) {
    with_variant(
        bias_gradient::Variants{} + TypeList<PerCall>{},
        [&](auto features) { return features.serves(problem); },
        [&]<class Features>(Features) {
          context.launch<bias_gradient::Sum<Math, Features>>(
              BiasGradientTile::count(buffers.d_bias), {problem, buffers, statistics});
        });
  });
}

}  // namespace jax_attn::cuda
