// The launches of the Hopper backward pass with a bias that the batch shares.

#include "cuda/device/sm90/shared_bias/config.h"
#include "cuda/host/launchers/launchers.h"
#include "cuda/host/launchers/sm90_backward.h"
#include "cuda/host/launchers/variants.h"

namespace jax_attn::cuda {

namespace {

using namespace sm90;

// The entries of a block must have the same steps, so a mask may only pad the keys. The sums of dK
// and dV run unbroken; see warp/long_sum.h.
bool suits(const Problem& problem, const BiasGradient& d_bias) {
  const Broadcast& shape = problem.bias.shape;
  const bool has_same_steps =
      !problem.query_lengths && !problem.bands && (!problem.mask || problem.mask.shape.rows == 1);
  return d_bias.data && d_bias.type == ElementType::kFloat32 && shape.sharers > 1 &&
         has_same_steps && problem.element_type == ElementType::kBFloat16 &&
         problem.has_aligned_bias() && shape.rows == problem.queries &&
         int64_t{problem.queries} * problem.group_size() <= warp::kRunTerms<BFloat16>;
}

// Neighbouring items are the tiles of one key head, which stream the same queries.
template <class Tiles>
gpu::WorkList work_list(const Problem& problem) {
  const int groups = problem.bias.shape.batch * Tiles::groups_per_bias_entry(problem.bias.shape);
  const int tiles = TileSlots{problem, Side::kKeys, Tiles::kHeld}.count();
  gpu::checked_work_count(int64_t{groups} * problem.key_heads * tiles);
  return {Schedule::make(groups, problem.key_heads, tiles, /*heads_that_fit=*/1,
                         /*last_tile_first=*/false),
          problem.group_size(),
          gpu::Anchor::kSequence,
          {}};
}

template <class Tiles>
void launch(const Problem& problem, const BackwardBuffers& buffers, Context context) {
  using Scratch = typename Tiles::Scratch;
  PassParams<Scratch> pass{
      problem, buffers, {}, {.delta = buffers.delta}, context.workspace.take<int>(1)};
  take_statistics_groups(pass.scratch, problem, context);
  take_query_sums(pass.scratch, problem, /*may_have_slack=*/true, context);

  // The whole gradient of the bias goes into its first part.
  const Broadcast& bias = problem.bias.shape;
  const Layout planes{bias.batch * bias.heads, bias.rows, 1, bias.columns};
  context.cleared(static_cast<float*>(buffers.d_bias.data), buffers.d_bias.parts * planes.size());

  find_key_centres(problem, buffers, context);
  launch_pass<BackwardPrologue<BFloat16, Scratch, Tiles::kValueSize>>(pass, context);
  const gpu::WorkList work = work_list<Tiles>(problem);
  context.launch_persistent<SharedBiasBackward<Tiles>>(
      work.size(),
      {.keys = side_maps(problem, buffers, Side::kKeys, Tiles::kHeld, context),
       .queries = side_maps(problem, buffers, Side::kQueries, Tiles::kStreamed, context),
       .bias = context.tensor_map({problem.bias.data, planes, Tiles::kStreamed}),
       .problem = problem,
       .buffers = buffers,
       .work = work,
       .scratch = pass.scratch});
  launch_pass<FinishQueryGradient<BFloat16, Scratch>>(pass, context);
}

}  // namespace

bool sm90_shared_bias_backward(const Problem& problem, const BackwardBuffers& buffers,
                               Context context) {
  if (!suits(problem, buffers.d_bias)) return false;
  return try_variant(
      SharedBiasVariants{}, [&]<class Tiles>(Tiles) { return holds<Tiles>(problem); },
      [&]<class Tiles>(Tiles) {
        const auto launch_on = [&](Context own) { launch<Tiles>(problem, buffers, own); };
        if (!context.has_room_for(launch_on)) return false;
        launch_on(context);
        return true;
      });
}

}  // namespace jax_attn::cuda
