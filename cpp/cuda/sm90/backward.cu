// The Hopper backward kernel, and the launch of it with the passes around it.
#include "cuda/sm90/attention.h"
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

namespace {

template <class Element, class Tiles>
class BackwardLaunch {
 public:
  static void run(const Problem& problem, const BackwardBuffers& buffers,
                  cuda::LaunchContext context) {
    BackwardLaunch launch(problem, buffers, context);
    launch.prologue();
    launch.main_kernel();
    launch.epilogue();
  }

 private:
  BackwardLaunch(const Problem& problem, const BackwardBuffers& buffers,
                 cuda::LaunchContext context)
      : problem_(problem),
        buffers_(buffers),
        context_(context),
        all_heads_(int64_t{problem.batch} * problem.query_heads),
        query_tiles_(tiles_to_cover(problem.queries, Tiles::kQueryTile, problem.query_lengths)),
        key_tiles_(tiles_to_cover(problem.keys, Tiles::kKeyTile, problem.key_lengths)) {
    cuda::checked_work_count(all_heads_ * greater(query_tiles_, key_tiles_));
    gpu::Workspace& workspace = context_.workspace;
    scratch_.tiles_per_head = ceil_div(problem.queries, Tiles::kQueryTile);
    const int64_t tiles = all_heads_ * scratch_.tiles_per_head;
    scratch_.claimed = workspace.take<int>(1);
    scratch_.statistics = workspace.take<RowStatistics<Tiles::kQueryTile>>(tiles);
    scratch_.query_gradient = workspace.take<QueryGradientTile<Tiles>>(tiles);

    const bool may_split = workspace.has_room_for<float>(key_gradient_floats());
    heads_per_item_ = may_split ? choose_heads_per_item() : problem.group_size();
    if (heads_per_item_ < problem.group_size()) {
      scratch_.key_gradient = workspace.take<float>(key_gradient_floats());
      scratch_.value_gradient = scratch_.key_gradient + problem.key_layout().size();
    }
  }

  int64_t key_gradient_floats() const {
    return problem_.key_layout().size() + problem_.value_layout().size();
  }

  // A block that takes a whole group of heads sums dK and dV in its registers and writes them once.
  // That may leave too few items to fill the device, and then the group is split.
  int choose_heads_per_item() const {
    constexpr int kStepsToStore = 3, kStepsToAdd = 8;  // what an item costs besides its steps
    const Visibility keys = problem_.static_visibility().transposed();
    const auto steps_at = [&](int key) {
      const Interval tile = Interval::of_size(key, Tiles::kKeyTile);
      return ceil_div<int64_t>(keys.seen_by_any(tile).size(), Tiles::kQueryTile);
    };
    const int64_t typical = steps_at(keys.rows / 2);
    const int64_t longest = greater(typical, greater(steps_at(0), steps_at(keys.rows - 1)));
    const int group = problem_.group_size();
    const auto duration = [&](int heads) {
      const int overhead = heads == group ? kStepsToStore : kStepsToAdd;
      const int64_t waves =
          ceil_div<int64_t>(all_heads_ / heads * key_tiles_, context_.device.multiprocessors);
      return greater(waves * (heads * typical + overhead), heads * longest + overhead);
    };
    int best = group;
    for (int heads = group / 2; heads > 0; --heads) {
      if (group % heads == 0 && duration(heads) < duration(best)) best = heads;
    }
    return best;
  }

  // A section is as many heads as keep their Q, dO and sums of dQ in L2.
  Schedule make_schedule() const {
    const int64_t bytes = int64_t{problem_.queries} * heads_per_item_ * Tiles::kHeadSize *
                          (2 * kElementBytes + sizeof(float));
    return Schedule::make(problem_.batch, problem_.query_heads / heads_per_item_, key_tiles_,
                          section_bytes(context_.device) / bytes,
                          last_rows_see_more(problem_.static_visibility().transposed(), false));
  }

  void prologue() const {
    if (scratch_.key_gradient) {
      cuda::fill_with_zeros(scratch_.key_gradient, key_gradient_floats() * sizeof(float),
                            context_.stream);
    }
    launch_pass("the sm90 backward prologue", backward_prologue_kernel<Element, Tiles>, 0);
  }

  void main_kernel() const {
    const Schedule schedule = make_schedule();
    const BackwardParams<Tiles> params{
        .query = cuda::make_tensor_map(buffers_.query, problem_.query_layout(), Tiles::kQueryTile),
        .key = cuda::make_tensor_map(buffers_.key, problem_.key_layout(), Tiles::kKeyTile),
        .value = cuda::make_tensor_map(buffers_.value, problem_.value_layout(), Tiles::kKeyTile),
        .d_out = cuda::make_tensor_map(buffers_.d_out, problem_.out_layout(), Tiles::kQueryTile),
        .problem = problem_,
        .work = {schedule, scratch_.claimed},
        .heads_per_item = heads_per_item_,
        .scratch = scratch_,
        .d_key = buffers_.d_key,
        .d_value = buffers_.d_value};
    cuda::launch(
        "the sm90 backward kernel", backward_kernel<Element, Tiles>,
        persistent_grid<BackwardRoles, BackwardStorage<Element, Tiles>>(schedule, context_.device),
        context_.stream, params);
  }

  void epilogue() const {
    launch_pass("the kernel that finishes dQ", query_gradient_kernel<Element, Tiles>,
                sizeof(QueryGradientStaging<Element, Tiles>));
    if (scratch_.key_gradient) {
      launch_rounding(scratch_.key_gradient, buffers_.d_key, problem_.key_layout());
      launch_rounding(scratch_.value_gradient, buffers_.d_value, problem_.value_layout());
    }
  }

  void launch_pass(const char* name, void (*kernel)(PassParams<Tiles>), int shared_bytes) const {
    const int blocks = static_cast<int>(all_heads_ * query_tiles_);
    cuda::launch(name, kernel, {blocks, kPassThreads, shared_bytes}, context_.stream,
                 PassParams<Tiles>{problem_, buffers_, scratch_, query_tiles_});
  }

  void launch_rounding(const float* source, void* target, Layout layout) const {
    const int64_t chunks = layout.size() / kChunkColumns;
    const int blocks = cuda::checked_work_count(ceil_div<int64_t>(chunks, kPassThreads));
    cuda::launch("the kernel that rounds dK and dV", rounding_kernel<Element>,
                 {blocks, kPassThreads}, context_.stream, RoundingParams{source, target, chunks});
  }

  const Problem& problem_;
  const BackwardBuffers& buffers_;
  cuda::LaunchContext context_;
  const int64_t all_heads_;
  const int query_tiles_;
  const int key_tiles_;
  int heads_per_item_;
  BackwardScratch<Tiles> scratch_{};
};

template <class Element>
auto choose_launcher(const Problem& problem) {
  const int head_size = problem.widest_head();
  if (head_size > Backward128::kHeadSize) return &BackwardLaunch<Element, Backward256>::run;
  if (head_size > Backward64::kHeadSize) return &BackwardLaunch<Element, Backward128>::run;
  return &BackwardLaunch<Element, Backward64>::run;
}

}  // namespace

void backward(const Problem& problem, const BackwardBuffers& buffers, cuda::LaunchContext context) {
  const auto launcher = problem.element_type == ElementType::kBFloat16
                            ? choose_launcher<BFloat16>(problem)
                            : choose_launcher<Float16>(problem);
  launcher(problem, buffers, context);
}

}  // namespace jax_attn::sm90
