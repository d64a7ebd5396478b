// The Hopper backward pass: one kernel for all three gradients, and the passes around it.
#include "cuda/sm90/attention.h"
#include "cuda/sm90/backward_launch.h"

namespace jax_attn::sm90 {
namespace {

// A block that takes a whole group of heads sums dK and dV in its registers and writes them once.
// That may leave too few items to fill the device, and then the group is split.
int choose_heads_per_item(const Problem& problem, gpu::TileShape shape,
                          const cuda::Device& device) {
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

template <class Element>
void launch_rounding(const float* source, void* target, Layout layout, cudaStream_t stream) {
  const int64_t chunks = layout.size() / kChunkColumns;
  const int blocks = gpu::checked_work_count(ceil_div<int64_t>(chunks, kPassThreads));
  cuda::launch("the kernel that rounds dK and dV", rounding_kernel<Element>, {blocks, kPassThreads},
               stream, RoundingParams{source, target, chunks});
}

template <class Element, class Tiles>
void launch(BackwardCall call) {
  const Problem& problem = call.problem;
  const cudaStream_t stream = call.context.stream;
  call.buffers.centring.is_taken_from_keys = Tiles::kCentresKeys;
  auto scratch = call.take_scratch<Tiles>();
  int* const claimed = call.launch_prologue<Element, Tiles>(scratch);

  const int64_t sum_floats = problem.key_layout().size() + problem.value_layout().size();
  const int heads_per_item =
      call.context.workspace.has_room_for<float>(sum_floats)
          ? choose_heads_per_item(problem, shape_of<Tiles>(), call.context.device)
          : problem.group_size();
  if (heads_per_item < problem.group_size()) {
    scratch.key_gradient = call.context.workspace.take<float>(sum_floats);
    scratch.value_gradient = scratch.key_gradient + problem.key_layout().size();
    cuda::fill_with_zeros(scratch.key_gradient, sum_floats * sizeof(float), stream);
  }
  call.launch_main<Element, Tiles>(scratch, {call.plan_work<Tiles>(heads_per_item), claimed});

  call.launch_pass<Tiles>("the kernel that finishes dQ",
                          query_gradient_kernel<Element, ScratchFor<Tiles>>, scratch,
                          sizeof(Correction<Element>[Tiles::kStreamed]));
  if (scratch.key_gradient) {
    launch_rounding<Element>(scratch.key_gradient, call.buffers.d_key, problem.key_layout(),
                             stream);
    launch_rounding<Element>(scratch.value_gradient, call.buffers.d_value, problem.value_layout(),
                             stream);
  }
}

}  // namespace

void backward(const Problem& problem, const BackwardBuffers& buffers,
              cuda::StatisticsArrays statistics, cuda::LaunchContext context) {
  const BackwardCall call{problem, buffers, statistics, context};
  if (problem.reproducible) return backward_reproducibly(call);
  using gpu::Capped, gpu::Dropping, gpu::General, gpu::Patterned;
  with_narrow_element(problem.element_type, [&]<class Element>(Element) {
    gpu::with_first_serving<Kernel<WithCentredKeys<Backward64>>, Kernel<Backward64Lean, Patterned>,
                            Kernel<Backward64Lean, Dropping>, Kernel<Backward64Lean, General>,
                            Kernel<WithCentredKeys<Backward96>>,
                            Kernel<WithCentredKeys<Backward128>>, Kernel<Backward128, Patterned>,
                            Kernel<Backward128, Capped>, Kernel<Backward128, Dropping>,
                            Kernel<Backward128, General>, Kernel<Backward192>, Kernel<Backward256>,
                            Kernel<Backward256, Capped>, Kernel<Backward256, General>>(
        problem, [&]<class Tiles>(Tiles) { launch<Element, Tiles>(call); });
  });
}

}  // namespace jax_attn::sm90
