// The launches of the Blackwell family's attention in 16 bits.

#include "cuda/device/sm100/backward/config.h"
#include "cuda/device/sm100/forward/config.h"
#include "cuda/host/launchers/launchers.h"
#include "cuda/host/launchers/passes.h"
#include "cuda/host/launchers/variants.h"

namespace jax_attn::cuda {

namespace {

using namespace sm100;

template <class Tiles>
void launch_forward(const Problem& problem, const ForwardBuffers& buffers, Context context) {
  int* const counter = context.workspace.take<int>(1);
  const int token_bytes = (problem.head_size + problem.value_head_size) * tma::kElementBytes;
  gpu::WorkList work = make_work_list(problem, {Tiles::shape(), token_bytes}, context);
  const PartialResults partials =
      split_tail(work, problem, Tiles::shape(), context.device.multiprocessors, context);
  context.launch_persistent<Forward<Tiles>>(
      work.size(),
      {.query =
           map_of(problem, Side::kQueries, buffers.query, problem.query_layout(), kTile, context),
       .key = map_of(problem, Side::kKeys, buffers.key, problem.key_layout(), kTile, context),
       .value = map_of(problem, Side::kKeys, buffers.value, problem.value_layout(), kTile, context),
       .problem = problem,
       .buffers = buffers,
       .work = work,
       .claimed = share_out(work, counter, context).claimed,
       .partials = partials});
  merge_tail(work, problem, Tiles::shape(), buffers, partials, context);
}

template <class Tiles>
void launch_backward(const Problem& problem, const BackwardBuffers& buffers, Context context) {
  using Sums = QuerySums<Tiles>;
  constexpr int kTokenBytes = Tiles::kHead * (2 * tma::kElementBytes + sizeof(float));
  const passes::StatisticsArrays statistics = prepare_backward(problem, buffers, context);
  const int64_t vectors = Sums::count(problem);
  const Sums sums{context.cleared(context.workspace.take<float4>(vectors), vectors)};
  const gpu::WorkList work = make_work_list(
      problem, {Tiles::shape(), kTokenBytes, problem.group_size(), gpu::Anchor::kSequence},
      context);

  const auto streamed = [&](const void* data, Layout layout) {
    return StreamedMaps{
        map_of(problem, Side::kQueries, data, layout, kTile / Tiles::kBlocks, context),
        map_of(problem, Side::kQueries, data, layout, kTile, context)};
  };
  context.launch<Backward<Tiles>>(
      int64_t{work.size()} * Tiles::kBlocks,
      {.key = map_of(problem, Side::kKeys, buffers.key, problem.key_layout(), kTile, context),
       .value = map_of(problem, Side::kKeys, buffers.value, problem.value_layout(), kTile, context),
       .query = streamed(buffers.query, problem.query_layout()),
       .d_out = streamed(buffers.d_out, problem.out_layout()),
       .problem = problem,
       .buffers = buffers,
       .statistics = statistics,
       .work = work,
       .sums = sums});

  const int slots = Sums::slots(problem).count();
  context.launch<FinishQueryGradient<Tiles>>(all_heads(problem) * slots,
                                             {problem, sums, buffers, slots});
}

}  // namespace

bool sm100_forward(const Problem& problem, const ForwardBuffers& buffers, Context context) {
  with_element_and_head_size(problem, HeadSizes{}, [&]<class Element, class Head>(Element, Head) {
    launch_forward<ForwardTiles<Element, Element, Head::kSize>>(problem, buffers, context);
  });
  return true;
}

bool sm100_backward(const Problem& problem, const BackwardBuffers& buffers, Context context) {
  const auto launch = [&](Context own) {
    with_element_and_head_size(problem, HeadSizes{}, [&]<class Element, class Head>(Element, Head) {
      launch_backward<BackwardTiles<Element, Head::kSize>>(problem, buffers, own);
    });
  };
  if (!context.has_room_for(launch)) return false;
  launch(context);
  return true;
}

}  // namespace jax_attn::cuda
