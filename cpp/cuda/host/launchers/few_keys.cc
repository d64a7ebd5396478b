// The launches for sequences whose keys all fit one tile.

#include "core/decoding.h"
#include "cuda/device/sm80/few_keys/config.h"
#include "cuda/device/sm90/few_keys/config.h"
#include "cuda/host/launchers/launchers.h"
#include "cuda/host/launchers/passes.h"
#include "cuda/host/launchers/sm90_backward.h"
#include "cuda/host/launchers/variants.h"
#include "gpu/host/stream_split.h"

namespace jax_attn::cuda {

namespace {

using namespace sm80::few_keys;

// A family that was chosen by name for its own kernels gets those.
bool is_offered(const Context& context) {
  return context.chosen_family == kNoneChosen || context.chosen_family == kSm80;
}

// Only the device knows the lengths of packed sequences, unless the call has a bound on them.
int most_tokens(const Problem& problem, Side side) {
  const bool is_bounded = problem.is_packed() && problem.longest_sequence > 0;
  return is_bounded ? problem.longest_sequence : problem.length(side);
}

template <class Tiles>
bool fits(const Problem& problem) {
  return most_tokens(problem, Side::kKeys) <= Tiles::kSize &&
         problem.widest_head() <= Tiles::kHeadSize &&
         (!problem.is_packed() || most_tokens(problem, Side::kQueries) <= Tiles::kSize);
}

template <class Tiles>
int query_tiles_of(const Problem& problem) {
  return ceil_div(most_tokens(problem, Side::kQueries), Tiles::kSize);
}

// Whether every step adds to all of one plane of the bias's gradient, and a block's steps to the
// same. A gradient that is not float32 has a single part, and so too few blocks.
template <class Tiles>
bool can_sum_bias(const Problem& problem, const BiasGradient& d_bias) {
  return Tiles::kMaySumBias && d_bias.data && d_bias.type == ElementType::kFloat32 &&
         problem.queries <= Tiles::kSize && d_bias.shape.batch == 1 &&
         (d_bias.shape.heads == 1 || problem.group_size() == 1);
}

// Beyond 32 keys and channels, Hopper's forward kernel is faster if both its consumers have rows.
bool loses_to_sm90(const Problem& problem, const Context& context) {
  const int block_heads = problem.group_size() % 2 == 0 ? 2 : 1;
  return runs(kSm90, context.device, context.chosen_family) && Plain::serves(problem) &&
         !problem.is_packed() && lesser(problem.keys, problem.widest_head()) > 32 &&
         problem.queries > sm90::kWarpgroupRows / block_heads;
}

// What the backward kernels of the two families differ in.
struct BackwardLoop {
  int tile;
  int query_tiles;
  int workers;
  bool can_sum_bias;
};

// Divides the work, and calls `launch(blocks, params)` with the passes that may follow it.
template <class Element, class Launch>
bool run_backward(const Problem& problem, const BackwardBuffers& buffers, Context context,
                  BackwardLoop loop, Launch launch) {
  const int steps = gpu::checked_work_count(int64_t{loop.query_tiles} * problem.group_size());
  const Sequences sequences = Sequences::of(problem, loop.tile);
  const int64_t key_heads = int64_t{problem.batch} * sequences.per_entry * problem.key_heads;

  // The kernel's sums run unbroken, so a long one must be cut into parts; see warp/long_sum.h.
  const int least_parts = ceil_div(steps, warp::kRunTerms<Element> / loop.tile);
  const bool sums_bias = least_parts == 1 && loop.can_sum_bias;
  const bool may_split = !problem.reproducible && !sums_bias && !problem.is_packed() &&
                         context.has_room_for([&](Context own) { take_key_sums(problem, own); });
  if (!may_split && least_parts > 1) return false;
  const gpu::StreamSplit split{key_heads, steps, loop.workers, /*steps_to_store=*/0,
                               /*steps_to_add=*/2};
  const int parts = may_split ? split.best_parts(least_parts) : 1;
  const int items = gpu::checked_work_count(key_heads * parts);

  Context own = context;
  const passes::KeySums sums = parts > 1 ? take_key_sums(problem, own) : passes::KeySums{};
  launch(
      sums_bias ? buffers.d_bias.parts * buffers.d_bias.shape.heads : lesser(items, loop.workers),
      {problem, buffers, sequences, {items, parts, loop.query_tiles, steps}, sums, sums_bias});
  round_key_sums(problem, buffers, sums, own);

  if (buffers.d_bias.data && !sums_bias) {
    BackwardBuffers rest = buffers;
    rest.centring = {}, rest.delta = nullptr;
    const passes::StatisticsArrays statistics = gather_statistics(problem, rest, context);
    sum_further_gradients(problem, rest, statistics, context);
  }
  return true;
}

template <class Element, class Tiles>
bool launch_backward(const Problem& problem, const BackwardBuffers& buffers, Context context) {
  const int resident =
      lesser(Tiles::kBackwardBlocks, context.device.resident_blocks(Tiles::kBackwardBytes));
  const BackwardLoop loop{Tiles::kSize, query_tiles_of<Tiles>(problem),
                          context.device.multiprocessors * resident,
                          can_sum_bias<Tiles>(problem, buffers.d_bias)};
  return run_backward<Element>(problem, buffers, context, loop,
                               [&](int blocks, const BackwardParams& params) {
                                 context.launch<Backward<Element, Tiles>>(blocks, params);
                               });
}

}  // namespace

bool few_keys_forward(const Problem& problem, const ForwardBuffers& buffers, Context context) {
  // The decoding kernel takes a group's heads together, and reads nothing that a mask hides whole.
  const bool is_decoding = suits_decoding(problem) && 2 * problem.queries <= problem.keys;
  if (!is_offered(context) || is_decoding || loses_to_sm90(problem, context)) return false;
  return with_first(
      ForwardVariants{}, [&]<class Tiles>(Tiles) { return fits<Tiles>(problem); },
      [&]<class Tiles>(Tiles) {
        const int query_tiles = query_tiles_of<Tiles>(problem);
        const Sequences sequences = Sequences::of(problem, Tiles::kSize);
        with_narrow_element(problem.element_type, [&]<class Element>(Element) {
          context.launch<Forward<Element, Tiles>>(
              all_heads(problem) * sequences.per_entry * query_tiles,
              {problem, buffers, sequences, query_tiles});
        });
      });
}

// A part of a row's keys needs the statistics of the whole row.
bool few_keys_backward(const Problem& problem, const BackwardBuffers& buffers, Context context) {
  if (!is_offered(context) || problem.is_part) return false;
  return try_variant(
      BackwardVariants{},
      [&]<class Tiles>(Tiles) {
        return fits<Tiles>(problem) && Tiles::kBackwardBytes <= context.device.block_shared_bytes;
      },
      [&]<class Tiles>(Tiles) {
        return with_narrow_element(problem.element_type, [&]<class Element>(Element) {
          return launch_backward<Element, Tiles>(problem, buffers, context);
        });
      });
}

// Up to half of its keys, the portable kernels have smaller tiles.
bool sm90_few_keys_backward(const Problem& problem, const BackwardBuffers& buffers,
                            Context context) {
  constexpr int kTile = sm90::FewKeysTiles::kSize;
  if (!is_offered(context) || problem.is_part || problem.is_packed() || problem.keys > kTile ||
      problem.keys <= kTile / 2) {
    return false;
  }
  const BackwardLoop loop{kTile, TileSlots{problem, Side::kQueries, kTile}.count(),
                          context.device.multiprocessors, false};
  return with_narrow_element(problem.element_type, [&]<class Element>(Element) {
    return run_backward<Element>(
        problem, buffers, context, loop, [&](int blocks, const BackwardParams& call) {
          const sm90::FewKeysParams params{
              side_maps(problem, buffers, Side::kKeys, kTile, context),
              side_maps(problem, buffers, Side::kQueries, kTile, context), call};
          with_variant(
              sm90::FewKeysVariants{}, [&](auto scored) { return problem.keys <= scored.kKeys; },
              [&]<class Own>(Own) {
                context.launch<sm90::FewKeysBackward<Element, Own::kKeys>>(blocks, params);
              });
        });
  });
}

}  // namespace jax_attn::cuda
