// The launches of the backward pass over selected keys.

#include "cuda/device/sm80/selected/config.h"
#include "cuda/host/launchers/launchers.h"
#include "cuda/host/launchers/passes.h"
#include "cuda/host/launchers/serving_passes.h"
#include "cuda/host/launchers/variants.h"

namespace jax_attn::cuda {

namespace {

// For P and dS, unless a single task needs more.
constexpr int64_t kMostWeightBytes = int64_t{288} << 20;

// To that pass, each list's heads are the queries of a single head. The arrays are the same.
passes::StatisticsArrays statistics_of_lists(const Problem& problem, const BackwardBuffers& buffers,
                                             Context& context) {
  Problem by_heads = problem;
  by_heads.queries = problem.query_heads, by_heads.query_heads = by_heads.key_heads = 1;
  return prepare_backward(by_heads, buffers, context);
}

// As many tasks at a time as there is room for, in whole waves.
template <class Element, class Tiles>
void launch_tasks(const Problem& problem, const BackwardBuffers& buffers, Context context) {
  const passes::StatisticsArrays statistics = statistics_of_lists(problem, buffers, context);
  const int all = gpu::checked_work_count(int64_t{problem.batch} * problem.key_heads *
                                          ceil_div(problem.group_size(), Tiles::kRows));
  const int keys = round_up(problem.keys, sm80::kWeighedKeys),
            wave = context.device.multiprocessors;
  const int64_t elements = int64_t{2} * Tiles::kRows * keys;
  constexpr int kSums = Tiles::kRows * Tiles::kWeighingColumnWarps;
  const int64_t task_bytes = elements * sizeof(Element) + kSums * sizeof(float);

  static_assert(kSums * sizeof(float) % gpu::Workspace::kAlignment == 0, "or pieces are padded");
  const int64_t room = lesser(kMostWeightBytes, context.workspace.bytes_left());
  int at_once = clamp<int64_t>(room / task_bytes, 1, all);
  if (wave < at_once && at_once < all) at_once -= at_once % wave;

  sm80::SelectedParams params{problem,
                              buffers,
                              statistics,
                              0,
                              0,
                              keys,
                              context.workspace.take<Element>(at_once * elements),
                              context.workspace.take<float>(int64_t{at_once} * kSums)};
  for (; params.first_task < all; params.first_task += at_once) {
    params.tasks = lesser(at_once, all - params.first_task);
    context.launch<sm80::WeighSelected<Element, Tiles>>(params.tasks, params);
    context.launch<sm80::SumSelected<Element, Tiles>>(
        int64_t{params.tasks} * ceil_div(problem.widest_head(), Tiles::kSlice), params);
  }
}

}  // namespace

bool selected_backward(const Problem& given, const BackwardBuffers& buffers, Context context) {
  const Problem problem = with_packed_lists(given, context);
  const int64_t rows = int64_t{problem.pages.count} * problem.key_heads;
  context.cleared(static_cast<float*>(buffers.d_key), rows * problem.head_size);
  if (!problem.is_latent())
    context.cleared(static_cast<float*>(buffers.d_value), rows * problem.value_head_size);

  const auto fits = [&]<class Tiles>(Tiles) {
    return (2 * problem.group_size() > Tiles::kRows || Tiles::kRows == warp::kRows) &&
           Tiles::kSharedBytes <= context.device.block_shared_bytes;
  };
  with_narrow_element(problem.element_type, [&]<class Element>(Element) {
    with_variant(sm80::SelectedVariants{}, fits, [&]<class Tiles>(Tiles) {
      launch_tasks<Element, Tiles>(problem, buffers, context);
    });
  });
  return true;
}

}  // namespace jax_attn::cuda
