// Chooses among the Hopper forward kernels.
#include "cuda/sm90/attention.h"
#include "cuda/sm90/forward_launch.h"

namespace jax_attn::sm90 {
namespace {

// The rows, real or not, that the busiest multiprocessor computes. Tiles decide the last bits, so a
// reproducible call counts those of one head, whatever the batch.
int64_t rows_in_series(const Problem& problem, int query_tile, const cuda::Device& device) {
  const int64_t tiles = TileSlots{problem, Side::kQueries, query_tile}.live_count();
  if (problem.reproducible) return tiles * query_tile;
  return ceil_div(tiles * problem.batch * problem.query_heads, int64_t{device.multiprocessors}) *
         query_tile;
}

bool suits_three_consumers(const Problem& problem, const cuda::Device& device) {
  return rows_in_series(problem, 3 * kWarpgroupRows, device) <=
         rows_in_series(problem, 2 * kWarpgroupRows, device) * kThirdConsumerGain;
}

bool suits_narrow_tiles(const Problem& problem) {
  return ceil_div(problem.keys, Forward64Narrow::kStreamed) ==
         ceil_div(problem.keys, Forward64Short::kStreamed);
}

template <class Element, class Tiles>
void run_in_pairs_if_that_pays(ForwardCall call) {
  call.pairing = Pairing::choose(call.problem, Tiles::kHeld, call.context.device.multiprocessors);
  call.pairing ? call.run<Element, Paired<Tiles>>() : call.run<Element, Tiles>();
}

template <class Element>
void run_without_features(ForwardCall call) {
  const Problem& problem = call.problem;
  const auto is_tall = [&] { return suits_three_consumers(problem, call.context.device); };
  if (Kernel<Forward64>::serves(problem)) {
    if (is_tall()) return call.run<Element, Kernel<Forward64>>();
    if (suits_narrow_tiles(problem)) return call.run<Element, Kernel<Forward64Narrow>>();
    return call.run<Element, Kernel<Forward64Short>>();
  }
  if (Kernel<Forward96>::serves(problem) && is_tall())
    return call.run<Element, Kernel<Forward96>>();
  if (Kernel<Forward128>::serves(problem))
    return run_in_pairs_if_that_pays<Element, Kernel<Forward128>>(call);
  if (Kernel<Forward192>::serves(problem)) return call.run<Element, Kernel<Forward192>>();
  run_in_pairs_if_that_pays<Element, Kernel<Forward256>>(call);
}

}  // namespace

bool stages_small_heads_bias(const Problem& problem, const cuda::Device& device) {
  return Kernel<ForwardWithBias<64>, gpu::OnlyBiased>::serves(problem) &&
         suits_three_consumers(problem, device);
}

void forward(const Problem& problem, const ForwardBuffers& buffers, cuda::LaunchContext context) {
  const ForwardCall call{problem, buffers, context};
  if (!gpu::Plain::serves(problem)) return run_with_features(call);
  with_narrow_element(problem.element_type,
                      [&]<class Element>(Element) { run_without_features<Element>(call); });
}

}  // namespace jax_attn::sm90
