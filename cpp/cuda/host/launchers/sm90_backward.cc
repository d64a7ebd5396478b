// The launches of the Hopper backward pass.

#include "cuda/device/sm90/backward/params.h"
#include "cuda/host/launchers/launchers.h"
#include "cuda/host/launchers/passes.h"
#include "cuda/host/launchers/variants.h"

namespace jax_attn::cuda {

namespace {

using namespace sm90;

// A block that takes a whole group of heads sums dK and dV in its registers and writes them once.
// That may leave too few items to fill the device, and then the group is split.
int choose_heads_per_item(const Problem& problem, gpu::TileShape shape, const Device& device) {
  constexpr int kStepsToStore = 3, kStepsToAdd = 8;  // what an item costs besides its steps
  const Visibility keys = problem.static_visibility().transposed();
  const auto steps_at = [&](int key) {
    return ceil_div<int64_t>(keys.seen_by_any(Interval::of_size(key, shape.held)).size(),
                             shape.streamed);
  };
  const int64_t typical = steps_at(keys.rows / 2);
  const int64_t longest = greater(typical, greater(steps_at(0), steps_at(keys.rows - 1)));
  const int64_t tiles = int64_t{problem.batch} * problem.query_heads *
                        TileSlots{problem, Side::kKeys, shape.held}.count();
  const int group = problem.group_size();
  const auto duration = [&](int heads) {
    const int overhead = heads == group ? kStepsToStore : kStepsToAdd;
    const int64_t waves = ceil_div<int64_t>(tiles / heads, device.multiprocessors);
    return greater(waves * (heads * typical + overhead), heads * longest + overhead);
  };
  int best = group;
  for (int heads = group / 2; heads > 0; --heads) {
    if (group % heads == 0 && duration(heads) < duration(best)) best = heads;
  }
  return best;
}

// `Tiles` are those of the kernel that holds keys.
template <class Element, class Tiles>
class BackwardLauncher {
  using Scratch = ScratchFor<Tiles>;

 public:
  // Enqueues what both ways of going on need.
  BackwardLauncher(const Problem& problem, const BackwardBuffers& buffers, Context context)
      : problem_(problem), buffers_(buffers), context_(context) {
    buffers_.centring.is_taken_from_keys = Tiles::kCentresKeys;
    statistics_ = Tiles::kOneSided || has_further_gradients(buffers)
                      ? take_statistics(problem, buffers, context_)
                      : passes::StatisticsArrays{.delta = buffers.delta};
    counter_ = context_.workspace.take<int>(1);
    scratch_.statistics = take_groups<typename Scratch::Statistics>(scratch_.statistics_groups);
    if constexpr (!Tiles::kOneSided)
      scratch_.query_gradient = take_groups<QueryGradientSector>(scratch_.pairs);

    find_key_centres(problem_, buffers_, context_);
    launch_over_queries<PrologueFor<Element, Tiles>>(context_);  // which clears the counter
  }

  // One kernel for all three gradients, which adds to dQ atomically.
  void run_one_pass() const {
    const int group = problem_.group_size();
    const int best = choose_heads_per_item(problem_, Tiles::shape(), context_.device);
    const bool splits = best < group && context_.has_room_for([&](Context trial) {
      launch_all_gradients(best, trial);
    });
    launch_all_gradients(splits ? best : group, context_);
    sum_further_gradients(problem_, buffers_, statistics_, context_);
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
  template <class T, class Groups>
  T* take_groups(Groups& groups) {
    const int64_t planes = all_heads(problem_) * Groups::kPlanes;
    groups = gpu::checked_groups<Groups>(problem_, Side::kQueries, planes);
    return context_.workspace.take<T>(planes * groups.per_plane);
  }

  // Where a group is split, its blocks add up dK and dV in float32.
  void launch_all_gradients(int heads_per_item, Context context) const {
    Scratch scratch = scratch_;
    const int64_t key_floats = problem_.key_layout().size(),
                  value_floats = problem_.value_layout().size();
    if (heads_per_item < problem_.group_size()) {
      const int64_t floats = key_floats + value_floats;
      scratch.key_gradient = context.cleared(context.workspace.take<float>(floats), floats);
      scratch.value_gradient = scratch.key_gradient + key_floats;
    }
    launch_main<Tiles>(scratch, {work_list<Tiles>(heads_per_item, context), counter_}, context);
    launch_over_queries<FinishQueryGradient<Element, Scratch>>(context);
    if (!scratch.key_gradient) return;
    round_sums(scratch.key_gradient, buffers_.d_key, key_floats, context);
    round_sums(scratch.value_gradient, buffers_.d_value, value_floats, context);
  }

  static void round_sums(const float* sums, void* target, int64_t count, const Context& context) {
    const int64_t chunks = count / kChunkColumns;
    context.launch<RoundSums<Element>>(ceil_div<int64_t>(chunks, kPassThreads),
                                       {sums, target, chunks});
  }

  template <class Kernel>
  void launch_over_queries(const Context& context) const {
    const int slots = TileSlots{problem_, Side::kQueries, Tiles::kStreamed}.count();
    context.launch<Kernel>(all_heads(problem_) * slots,
                           {problem_, buffers_, scratch_, statistics_, counter_, slots});
  }

  // The sums of dQ stream through L2 with the queries, where a kernel has them. As much again
  // passes through it with the held side and its gradients.
  template <class Own>
  gpu::WorkList work_list(int heads_per_item, Context& context) const {
    const int side_bytes = (Own::kHeadSize + Own::kValueSize) * kElementBytes;
    const int token_bytes =
        Own::kOneSided ? side_bytes : 2 * (side_bytes + Own::kHeadSize * int{sizeof(float)});
    const auto anchor = Own::kSide == Side::kKeys ? gpu::Anchor::kSequence : gpu::Anchor::kBand;
    return make_work_list(problem_, {Own::shape(), token_bytes, heads_per_item, anchor}, context);
  }

  template <class Own>
  void launch_main(const ScratchFor<Own>& scratch, const gpu::WorkSource& work,
                   const Context& context) const {
    context.launch_persistent<Backward<Element, Own>>(
        work.list.size(), {.held = maps(Own::kSide, Own::kHeld, context),
                           .streamed = maps(other(Own::kSide), Own::kStreamed, context),
                           .problem = problem_,
                           .buffers = buffers_,
                           .work = work,
                           .scratch = scratch,
                           .statistics = statistics_});
  }

  SideMaps maps(Side side, int rows, const Context& context) const {
    const auto map = [&](const void* data, Layout layout) {
      return map_of(problem_, side, data, layout, rows, context);
    };
    if (side == Side::kQueries) {
      return {map(buffers_.query, problem_.query_layout()),
              map(buffers_.d_out, problem_.out_layout())};
    }
    return {map(buffers_.key, problem_.key_layout()), map(buffers_.value, problem_.value_layout())};
  }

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
  const auto fits = [&]<class Tiles>(Tiles) {
    return holds<Tiles>(problem) && !(Tiles::kCentresKeys && problem.is_part);
  };
  with_narrow_element(problem.element_type, [&]<class Element>(Element) {
    with_variant(variants, fits, [&]<class Tiles>(Tiles) {
      run(BackwardLauncher<Element, Tiles>(problem, buffers, context));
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
