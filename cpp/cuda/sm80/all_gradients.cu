// The portable backward pass in one kernel, which holds keys and adds to dQ atomically.
#include "cuda/sm80/backward.h"

namespace jax_attn::sm80 {
namespace {

template <class Tiles>
bool try_to_launch(const Problem& problem, const BackwardBuffers& buffers,
                   cuda::StatisticsArrays statistics, cuda::LaunchContext context) {
  const TileSlots slots{problem, Side::kQueries, Tiles::kStreamed};
  const int64_t all_heads = int64_t{problem.batch} * problem.query_heads;
  using Sums = QuerySums<Tiles>;
  const auto fragments =
      gpu::checked_groups<typename Sums::Fragments>(problem, Side::kQueries, all_heads);
  const int64_t floats = all_heads * fragments.per_plane * Sums::kFragmentFloats;
  if (!context.workspace.has_room_for<float>(floats)) return false;
  const Sums sums{context.workspace.take<float>(floats), fragments};
  cuda::fill_with_zeros(sums.data, floats * sizeof(float), context.stream);

  launch_backward<Tiles>(problem, buffers, statistics, context, sums);
  cuda::launch("the kernel that finishes dQ", finish_query_gradient_kernel<Tiles>,
               {gpu::checked_work_count(all_heads * slots.count()), Tiles::kThreads},
               context.stream, FinishParams<Tiles>{problem, sums, buffers, slots.count()});
  return true;
}

}  // namespace

bool try_backward_at_once(const Problem& problem, const BackwardBuffers& buffers,
                          cuda::StatisticsArrays statistics, cuda::LaunchContext context) {
  bool launched = false;
  with_tiles_for_all_gradients(problem, context.device.block_shared_bytes, [&]<class Tiles>(Tiles) {
    launched = try_to_launch<Tiles>(problem, buffers, statistics, context);
  });
  return launched;
}

}  // namespace jax_attn::sm80
