// The Hopper backward kernel, and what its two ways of being launched have in common.
#pragma once

#include "cuda/passes/key_centres.h"
#include "cuda/passes/planning.h"
#include "cuda/sm90/backward_centring.h"
#include "cuda/sm90/backward_consumer.h"
#include "cuda/sm90/backward_passes.h"
#include "cuda/sm90/backward_producer.h"
#include "cuda/sm90/specialised_block.h"

namespace jax_attn::sm90 {

template <class Element, class Tiles>
__global__ void __launch_bounds__(BackwardRoles::kThreads, 1)
    backward_kernel(const __grid_constant__ BackwardParams<Tiles> params) {
  run_specialised_block<BackwardRoles, BackwardProducer<Element, Tiles>,
                        BackwardConsumer<Element, Tiles>, CentringWarp<Element, Tiles>>(params);
}

// One call's arguments. Each kernel's tables are taken from a copy of the context, so that the next
// can use the same memory.
struct BackwardCall {
  const Problem& problem;
  BackwardBuffers buffers;
  cuda::StatisticsArrays statistics;
  cuda::LaunchContext context;

  template <class Tiles>
  ScratchFor<Tiles> take_scratch() {
    using Scratch = ScratchFor<Tiles>;
    Scratch scratch{};
    scratch.statistics = take_groups<typename Scratch::Statistics>(scratch.statistics_groups);
    if constexpr (!Tiles::kOneSided)
      scratch.query_gradient = take_groups<QueryGradientSector>(scratch.pairs);
    return scratch;
  }

  // Returns the count of claimed work, which it clears for the kernel that follows.
  template <class Element, class Tiles>
  int* launch_prologue(const ScratchFor<Tiles>& scratch) {
    cuda::find_key_centres(problem, buffers, context.stream);
    int* const claimed = context.workspace.take<int>(1);
    launch_pass<Tiles>("the sm90 backward prologue",
                       backward_prologue_kernel<Element, ScratchFor<Tiles>, Tiles::kValueSize>,
                       scratch, 0, claimed);
    return claimed;
  }

  template <class Tiles, class Params>
  void launch_pass(const char* name, void (*kernel)(Params), const ScratchFor<Tiles>& scratch,
                   int shared_bytes, int* claimed = nullptr) const {
    const int slots = TileSlots{problem, Side::kQueries, Tiles::kStreamed}.count();
    cuda::launch(name, kernel,
                 {gpu::checked_work_count(all_heads() * slots), kPassThreads, shared_bytes},
                 context.stream, Params{problem, buffers, scratch, statistics, claimed, slots});
  }

  template <class Element, class Tiles>
  void launch_main(const ScratchFor<Tiles>& scratch, const WorkSource& work) const {
    const BackwardParams<Tiles> params{.held = maps(Tiles::kSide, Tiles::kHeld),
                                       .streamed = maps(other(Tiles::kSide), Tiles::kStreamed),
                                       .problem = problem,
                                       .buffers = buffers,
                                       .work = work,
                                       .scratch = scratch,
                                       .statistics = statistics};
    cuda::launch(
        "the sm90 backward kernel", backward_kernel<Element, Tiles>,
        persistent_grid<BackwardRoles, BackwardStorage<Element, Tiles>>(work, context.device),
        context.stream, params);
  }

  // The sums of dQ stream through L2 with the queries, where a kernel has them. As much again
  // passes through it with the held side and its gradients.
  template <class Tiles>
  gpu::WorkList plan_work(int heads_per_item) {
    const int side_bytes = (Tiles::kHeadSize + Tiles::kValueSize) * kElementBytes;
    const int token_bytes =
        Tiles::kOneSided ? side_bytes : 2 * (side_bytes + Tiles::kHeadSize * int{sizeof(float)});
    const auto anchor = Tiles::kSide == Side::kKeys ? gpu::Anchor::kSequence : gpu::Anchor::kBand;
    return cuda::plan_work(problem, {shape_of<Tiles>(), token_bytes, heads_per_item, anchor},
                           context);
  }

  int64_t all_heads() const { return int64_t{problem.batch} * problem.query_heads; }

 private:
  template <class T, class Groups>
  T* take_groups(Groups& groups) {
    const int64_t planes = all_heads() * Groups::kPlanes;
    groups = gpu::checked_groups<Groups>(problem, Side::kQueries, planes);
    return context.workspace.take<T>(planes * groups.per_plane);
  }

  SideMaps maps(Side side, int rows) const {
    const auto map = [&](const void* data, Layout layout) {
      return cuda::make_tensor_map(data, layout, rows, problem.is_packed());
    };
    if (side == Side::kQueries) {
      return {map(buffers.query, problem.query_layout()), map(buffers.d_out, problem.out_layout())};
    }
    return {map(buffers.key, problem.key_layout().with_batch(problem.key_batch)),
            map(buffers.value, problem.value_layout().with_batch(problem.key_batch))};
  }
};

// In reproducible.cu.
void backward_reproducibly(BackwardCall call);

}  // namespace jax_attn::sm90
