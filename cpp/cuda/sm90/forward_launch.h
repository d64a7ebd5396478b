// The Hopper forward kernel, and the launches around it.
#pragma once

#include <type_traits>

#include "cuda/passes/planning.h"
#include "cuda/passes/tail.h"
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

// One call's arguments.
struct ForwardCall {
  const Problem& problem;
  const ForwardBuffers& buffers;
  cuda::LaunchContext context;
  Pairing pairing = {};  // for a kernel that is Paired

  template <class Element, class Tiles>
  void run() {
    const gpu::TileShape shape = pairing.shape_of_item(shape_of<Tiles>());
    const int token_bytes = (problem.head_size + problem.value_head_size) * kElementBytes;
    gpu::WorkList list = cuda::plan_work(problem,
                                         {.shape = shape,
                                          .token_bytes = token_bytes,
                                          .heads_per_item = pairing.heads_per_item(),
                                          .blocks_per_item = Tiles::kClusterBlocks},
                                         context);
    if constexpr (kMaySplit<Tiles>) {
      const int workers = context.device.multiprocessors / Tiles::kClusterBlocks;
      const PartialResults partials =
          gpu::split_tail(list, problem, shape, workers, context.workspace);
      if (list.tail.items > 0) {
        launch<Element, std::conditional_t<kIsPaired<Tiles>, Tiles, Splitting<Tiles>>>(list,
                                                                                       partials);
        return cuda::merge_tail(list, problem, shape, buffers, partials, context.stream);
      }
    }
    launch<Element, Tiles>(list, {});
  }

 private:
  template <class Tiles>
  static constexpr bool kMaySplit = std::is_same_v<typename Tiles::Features, gpu::Plain> &&
                                    !std::is_base_of_v<Forward64Narrow, Tiles>;

  template <class Element, class Tiles>
  void launch(const gpu::WorkList& list, PartialResults partials) {
    const int entries = problem.key_batch;
    const Broadcast& bias = problem.bias.shape;
    const ForwardParams params{
        .query = map(buffers.query, problem.query_layout(), kWarpgroupRows),
        .key = map(buffers.key, problem.key_layout().with_batch(entries), Tiles::kStreamed),
        .value = map(buffers.value, problem.value_layout().with_batch(entries), Tiles::kStreamed),
        .bias = Tiles::kStagesBias
                    ? map(problem.bias.data, {bias.batch * bias.heads, bias.rows, 1, bias.columns},
                          Tiles::kHeld)
                    : CUtensorMap{},
        .problem = problem,
        .buffers = buffers,
        .work = kIsPaired<Tiles> ? WorkSource{list, take_cleared_count(context)}
                                 : share_out(list, context),
        .partials = partials,
        .pairing = pairing};
    using Storage = ForwardStorage<Element, Tiles>;
    cuda::launch("the sm90 forward kernel", forward_kernel<Element, Tiles>,
                 persistent_grid<ForwardRoles<Tiles>, Storage>(params.work, context.device),
                 context.stream, params);
  }

  CUtensorMap map(const void* data, Layout layout, int rows) const {
    return cuda::make_tensor_map(data, layout, rows, problem.is_packed());
  }
};

void run_with_features(ForwardCall call);

}  // namespace jax_attn::sm90
