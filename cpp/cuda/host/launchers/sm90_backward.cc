// The launches of the Hopper backward pass.

#include "cuda/host/launchers/sm90_backward.h"
#include "cuda/device/sm90/backward/params.h"
#include "cuda/host/launchers/launchers.h"
#include "cuda/host/launchers/passes.h"
#include "cuda/host/launchers/variants.h"
#include "gpu/host/stream_split.h"

namespace jax_attn::cuda {

namespace {

using namespace sm90;

constexpr int kStepsToStore = 3, kStepsToAdd = 8;  // what an item costs besides its steps

// A block that takes a whole group of heads sums dK and dV in its registers and writes them once.
// That may leave too few items to fill the device, or let blocks drift apart, and then the group is
// split.
int choose_heads_per_item(const Problem& problem, WorkRequest request, const Device& device) {
  // A step whose queries come from memory takes as long as if its tile had so many more keys.
  constexpr double kMissInKeys = 32;
  // A smaller slowdown is not worth the float32 copies of dK and dV that a split needs.
  constexpr double kLeastLoss = 0.03;
  const gpu::TileShape shape = request.shape;
  const double cost_of_miss = kMissInKeys / shape.held;  // in steps
  const Visibility keys = problem.static_visibility().transposed();
  const auto steps_at = [&](int key) {
    return ceil_div<int64_t>(keys.seen_by_any(Interval::of_size(key, shape.held)).size(),
                             shape.streamed);
  };
  const int64_t typical = steps_at(keys.rows / 2);
  const int64_t longest = greater(typical, greater(steps_at(0), steps_at(keys.rows - 1)));
  const int64_t tiles = all_heads(problem) * ceil_div(problem.keys, shape.held);
  const int group = problem.group_size();
  const auto duration = [&](int heads) {
    const int overhead = heads == group ? kStepsToStore : kStepsToAdd;
    const int64_t waves = ceil_div<int64_t>(tiles / heads, device.multiprocessors);
    request.heads_per_item = heads;
    const double loss = cost_of_miss * share_lost_to_drift(problem, request);
    const double pace = loss < kLeastLoss ? 1 : 1 + loss;
    return pace * greater(waves * (heads * typical + overhead), heads * longest + overhead);
  };
  int best = group;
  for (int heads = group / 2; heads > 0; --heads) {
    if (group % heads == 0 && duration(heads) < duration(best)) best = heads;
  }
  return best;
}

// The queries of a last wave that would leave multiprocessors idle. Where keys are few, as in
// cross-attention, that is the only wave.
TailSplit choose_tail(const gpu::WorkList& work, const Problem& problem, gpu::TileShape shape,
                      const Device& device) {
  constexpr int kStepsToClearAndRound = 4;
  const int workers = device.multiprocessors, all = work.schedule.size(), items = all % workers;
  const int queries = problem.static_visibility().transposed().seen_by_any({0, shape.held}).size();
  if (items == 0 || queries == 0 || !gpu::may_split_tail(work, problem, workers)) return {};
  const gpu::StreamSplit split{items, ceil_div(queries, shape.streamed), workers, kStepsToStore,
                               kStepsToAdd};
  const int parts = split.best_parts();
  const int64_t saved = split.duration(1) - split.duration(parts) - kStepsToClearAndRound;
  const bool pays = saved > TailSplit::kMinGain * ceil_div(all, workers) * split.duration(1);
  return pays ? TailSplit{all - items, items, parts} : TailSplit{};
}

int64_t all_key_heads(const Problem& problem) { return int64_t{problem.batch} * problem.key_heads; }

// The sums of dQ of all blocks must stay in L2, and the heads must fill their last wave nearly as
// well as tiles would. What the epilogue and the clearing cost makes up for some of that.
template <class Tiles>
bool suits_whole_heads(const Problem& problem, const Device& device) {
  constexpr double kMostSumBytes = 192 * 1024, kLeastOccupancy = 0.8;
  const double sum_bytes =
      double(problem.queries) * problem.group_size() * Tiles::kHeadSize * sizeof(float);
  const int64_t heads = all_key_heads(problem);
  return !problem.is_packed() && sum_bytes <= kMostSumBytes &&
         heads >= kLeastOccupancy * round_up<int64_t>(heads, device.multiprocessors);
}

// `Tiles` are those of the kernel that holds keys.
template <class Element, class Tiles>
class BackwardLauncher {
  using Scratch = ScratchFor<Tiles>;

 public:
  // Enqueues what both ways of going on need. Without `has_room` it takes only what it cannot do
  // without, which is what a program that an earlier release exported has.
  BackwardLauncher(const Problem& problem, const BackwardBuffers& buffers, bool has_room,
                   Context context)
      : has_room_(has_room), problem_(problem), buffers_(buffers), context_(context) {
    buffers_.centring.is_taken_from_keys = Tiles::kCentresKeys;
    statistics_ = Tiles::kOneSided || has_further_gradients(buffers)
                      ? take_statistics(problem, buffers, context_)
                      : passes::StatisticsArrays{.delta = buffers.delta};
    counter_ = context_.workspace.take<int>(1);
    take_statistics_groups(scratch_, problem, context_);
    if constexpr (Tiles::kTakesWholeHeads) {
      take_block_sums();
    } else if constexpr (!Tiles::kOneSided) {
      take_query_sums(scratch_, problem, has_room, context_);
    }

    find_key_centres(problem_, buffers_, context_);
    launch_over_queries<PrologueFor<Element, Tiles>>(context_);  // which clears the counter
  }

  // One kernel for all three gradients, which adds to dQ atomically.
  void run_one_pass() const {
    if constexpr (Tiles::kTakesWholeHeads) {
      launch_whole_heads(context_);
    } else {
      const int best = choose_heads_per_item(problem_, work_request<Tiles>(1), context_.device);
      const bool splits = has_room_ || context_.has_room_for([&](Context trial) {
        launch_all_gradients(best, trial);
      });
      launch_all_gradients(splits ? best : problem_.group_size(), context_);
      sum_further_gradients(problem_, buffers_, statistics_, context_);
    }
  }

  // One kernel for dK and dV, and one for dQ. The second computes the scores and dP again, which
  // makes seven products instead of five, but neither needs atomics.
  void run_two_passes() const {
    Context keys = context_, queries = context_;
    launch_main<Tiles>(scratch_, {work_list<Tiles>(problem_.group_size(), keys), counter_},
                       context_);
    using QueryTiles = QueryGradientFor<Tiles>;
    launch_main<QueryTiles>({}, share_out(work_list<QueryTiles>(1, queries), counter_, context_),
                            context_);
    sum_further_gradients(problem_, buffers_, statistics_, context_);
  }

 private:
  void take_block_sums() {
    const int64_t blocks =
        lesser<int64_t>(all_key_heads(problem_), context_.device.multiprocessors);
    const int tiles = problem_.group_size() * ceil_div(problem_.queries, Tiles::kStreamed);
    scratch_.block_sums = context_.workspace.take<float4>(blocks * tiles * kWholeHeadTileVectors);
  }

  // Where a group or the last wave is split, its blocks add up dK and dV in float32.
  void launch_all_gradients(int heads_per_item, Context context) const {
    Scratch scratch = scratch_;
    gpu::WorkList work = work_list<Tiles>(heads_per_item, context);
    if (Tiles::kSplitsTail && has_room_)
      work.tail = choose_tail(work, problem_, Tiles::shape(), context.device);
    if (heads_per_item < problem_.group_size()) {
      scratch.key_sums = take_key_sums(problem_, context);
    } else if (work.tail.items > 0) {
      scratch.key_sums = take_key_sums(problem_, context, {work.schedule, work.tail, Tiles::kHeld});
    }
    launch_main<Tiles>(scratch, {work, counter_}, context);
    launch_over_queries<FinishQueryGradient<Element, Scratch>>(context);
    round_key_sums(problem_, buffers_, scratch.key_sums, context);
  }

  // A head's tiles are neighbours in the schedule, and a block claims them together.
  void launch_whole_heads(Context context) const {
    const int group = problem_.group_size();
    const int tiles = TileSlots{problem_, Side::kKeys, Tiles::kHeld}.count();
    gpu::checked_work_count(all_key_heads(problem_) * tiles);
    const Schedule schedule = Schedule::make(problem_.batch, problem_.key_heads, tiles,
                                             /*heads_that_fit=*/1, /*last_tile_first=*/true);
    launch_main<Tiles>(scratch_, {{schedule, group, gpu::Anchor::kSequence, {}}, counter_},
                       context);
  }

  template <class Kernel>
  void launch_over_queries(const Context& context) const {
    launch_pass<Kernel>({problem_, buffers_, scratch_, statistics_, counter_}, context);
  }

  // The sums of dQ stream through L2 with the queries, where a kernel has them. As much again
  // passes through it with the held side and its gradients.
  template <class Own>
  static WorkRequest work_request(int heads_per_item) {
    const int side_bytes = (Own::kHeadSize + Own::kValueSize) * kElementBytes;
    const int token_bytes =
        Own::kOneSided ? side_bytes : 2 * (side_bytes + Own::kHeadSize * int{sizeof(float)});
    const auto anchor = Own::kSide == Side::kKeys ? gpu::Anchor::kSequence : gpu::Anchor::kBand;
    return {Own::shape(), token_bytes, heads_per_item, anchor};
  }

  template <class Own>
  gpu::WorkList work_list(int heads_per_item, Context& context) const {
    return make_work_list(problem_, work_request<Own>(heads_per_item), context);
  }

  template <class Own>
  void launch_main(const ScratchFor<Own>& scratch, const gpu::WorkSource& work,
                   const Context& context) const {
    context.launch_persistent<Backward<Element, Own>>(
        Own::kTakesWholeHeads ? work.list.schedule.all_heads : work.list.size(),
        {.held = side_maps(problem_, buffers_, Own::kSide, Own::kHeld, context),
         .streamed = side_maps(problem_, buffers_, other(Own::kSide), Own::kStreamed, context),
         .problem = problem_,
         .buffers = buffers_,
         .work = work,
         .scratch = scratch,
         .statistics = statistics_});
  }

  const bool has_room_;
  const Problem& problem_;
  BackwardBuffers buffers_;
  Context context_;
  passes::StatisticsArrays statistics_;
  int* counter_;  // of claimed work
  Scratch scratch_{};
};

// Calls `run(launcher)` for the first variant that fits. With small heads the work is in the bias,
// which only the portable kernels load ahead.
template <class Variants, class Run>
bool with_launcher(Variants variants, const Problem& problem, const BackwardBuffers& buffers,
                   const Context& context, Run run) {
  if (context.chosen_family != kSm90 && sm80_stages_bias(problem)) return false;
  with_narrow_element(problem.element_type, [&]<class Element>(Element) {
    const auto has_room = [&]<class Tiles>(Tiles) {
      return context.has_room_for([&](Context trial) {
        run(BackwardLauncher<Element, Tiles>(problem, buffers, true, trial));
      });
    };
    const auto fits = [&]<class Tiles>(Tiles tiles) {
      if (!holds<Tiles>(problem) || (Tiles::kCentresKeys && problem.is_part)) return false;
      return !Tiles::kTakesWholeHeads ||
             (suits_whole_heads<Tiles>(problem, context.device) && has_room(tiles));
    };
    with_variant(variants, fits, [&]<class Tiles>(Tiles tiles) {
      const bool is_roomy = Tiles::kTakesWholeHeads || has_room(tiles);  // `fits` has asked those
      run(BackwardLauncher<Element, Tiles>(problem, buffers, is_roomy, context));
    });
  });
  return true;
}

}  // namespace

bool sm90_backward(const Problem& problem, const BackwardBuffers& buffers, Context context) {
  return with_launcher(BackwardVariants{} + PerCallBackwardVariants{}, problem, buffers, context,
                       [](const auto& launcher) { launcher.run_one_pass(); });
}

bool sm90_two_pass_backward(const Problem& problem, const BackwardBuffers& buffers,
                            Context context) {
  return with_launcher(KeyGradientVariants{} + PerCallKeyGradientVariants{}, problem, buffers,
                       context, [](const auto& launcher) { launcher.run_two_passes(); });
}

}  // namespace jax_attn::cuda
