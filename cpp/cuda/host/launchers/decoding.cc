// The decoding kernel's launch: how many workers there are, and the passes around them.

#include "cuda/device/decoding/config.h"
#include "cuda/host/launchers/launchers.h"
#include "cuda/host/launchers/passes.h"
#include "cuda/host/launchers/variants.h"

namespace jax_attn::cuda {

namespace {

struct Occupancy {
  int workers;
  int block_heads;  // key heads that one block works on
};

// Enough to fill the device once, as a second wave would begin with an idle memory. Blocks are as
// large as they can be without leaving much of it empty.
template <class Tiles>
Occupancy fill_device(const Problem& problem, const Jobs& jobs, const Device& device) {
  const auto with = [&](int block_heads) {
    const int fitting = device.resident_blocks(block_heads * Tiles::kHeadBytes);
    const int blocks =
        device.multiprocessors * lesser(Tiles::kResidentHeads / block_heads, fitting);
    const int64_t workers = blocks * block_heads / problem.key_heads;
    return Occupancy{int(lesser(workers, KeySplit::most_workers(problem, jobs))), block_heads};
  };
  const int most_workers = with(1).workers;
  for (int block_heads = Tiles::kMaxBlockHeads; block_heads > 1; --block_heads) {
    const Occupancy candidate = with(block_heads);
    const int64_t blocks = int64_t{candidate.workers} * problem.key_heads / block_heads;
    if (problem.key_heads % block_heads == 0 && 4 * candidate.workers >= 3 * most_workers &&
        4 * blocks >= 3 * device.multiprocessors) {
      return candidate;
    }
  }
  return {greater(most_workers, 1), 1};
}

template <class Tiles>
bool launch(const Problem& problem, const ForwardBuffers& buffers, Context context) {
  const Jobs jobs = Jobs::of(problem, Tiles::kRows);
  const auto [wanted_workers, block_heads] = fill_device<Tiles>(problem, jobs, context.device);
  const auto split_kv = gpu::SplitKv::take(problem, jobs, wanted_workers, context.workspace);
  if (!split_kv) return false;

  if (problem.has_pattern()) {
    const auto lists = gpu::ListParams::of(problem, split_kv->split.jobs, warp::kThreads);
    context.launch<passes::ListTiles>({jobs.count, lists.warps * warp::kThreads}, lists);
  }
  context.launch<decoding::Forward<Tiles>>({split_kv->workers * problem.key_heads / block_heads,
                                            block_heads * Tiles::kThreads, block_heads},
                                           {problem, buffers, split_kv->split, split_kv->partials,
                                            split_kv->workers, block_heads, split_kv->run_size()});
  if (split_kv->workers > 1) merge_parts(split_kv->merge(problem, buffers), context);
  return true;
}

}  // namespace

bool decoding_forward(const Problem& problem, const ForwardBuffers& buffers, Context context) {
  if (!suits_decoding(problem)) return false;
  const bool is_wide =
      problem.element_type != ElementType::kFloat32 &&
      problem.queries * problem.group_size() > decoding::kNarrowWarps * warp::kRows;
  const auto fits = [&]<class Tiles>(Tiles) {
    return (Tiles::kWarps == decoding::kWideWarps) == is_wide &&
           problem.widest_head() <= Tiles::kHeadSize && Tiles::Features::serves(problem);
  };
  bool is_launched = false;
  with_arithmetic(problem, [&]<class Math>(Math) {
    with_variant(
        decoding::Variants<Math>{} + decoding::Variants<Math, PerCall>{}, fits,
        [&]<class Tiles>(Tiles) { is_launched = launch<Tiles>(problem, buffers, context); });
  });
  return is_launched;
}

}  // namespace jax_attn::cuda
