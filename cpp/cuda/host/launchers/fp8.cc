// The launches of the forward pass in FP8. Only the main loop differs between the families.

#include "cuda/device/fp8/config.h"
#include "cuda/device/sm100/forward/config.h"
#include "cuda/device/sm120/config.h"
#include "cuda/device/sm90/fp8/config.h"
#include "cuda/host/launchers/launchers.h"
#include "cuda/host/launchers/passes.h"
#include "cuda/host/launchers/variants.h"

namespace jax_attn::cuda {

namespace {

template <class Element, int kHeadSize>
fp8::Quantised<kHeadSize> quantise_keys_and_values(const Problem& problem,
                                                   const ForwardBuffers& buffers,
                                                   Context& context) {
  using namespace fp8;
  const int64_t planes = int64_t{problem.batch} * problem.key_heads;
  const int tiles =
      gpu::checked_work_count(planes * Quantised<kHeadSize>::slots(problem).live_count());
  const int sequences = gpu::checked_work_count(planes * problem.sequences_per_entry());
  gpu::Workspace& workspace = context.workspace;
  const QuantiserParams<kHeadSize> params{
      problem,
      buffers,
      {workspace.take<Tile<kHeadSize>>(tiles), workspace.take<Channels<kHeadSize>>(sequences)},
      workspace.take<Summary>(int64_t{tiles} * kHeadSize)};

  const int64_t slices = int64_t{sequences} * kHeadSize / Reduction::kChannels;
  context.launch<Summarise<Element, kHeadSize>>(tiles, params);
  context.launch<FindChannels<kHeadSize>>(slices, params);
  context.launch<Quantise<Element, kHeadSize>>(tiles, params);
  context.launch<CorrectMeans<kHeadSize>>(slices, params);
  return params.quantised;
}

// `Loop` has the shape of a family's tiles, and launches a kernel that fills a multiprocessor.
template <template <class, int> class Loop, class HeadSizes = fp8::HeadSizes>
bool launch(const Problem& problem, const ForwardBuffers& buffers, Context context) {
  with_element_and_head_size(problem, HeadSizes{}, [&]<class Element, class Head>(Element, Head) {
    constexpr int kHeadSize = Head::kSize;
    constexpr gpu::TileShape kShape = Loop<Element, kHeadSize>::kShape;
    int* const counter = context.workspace.take<int>(1);
    const auto quantised = quantise_keys_and_values<Element, kHeadSize>(problem, buffers, context);
    gpu::WorkList work = make_work_list(problem,
                                        {.shape = kShape,
                                         .token_bytes = 2 * kHeadSize * sizeof(Float8),
                                         .anchor = gpu::Anchor::kSequence},
                                        context);
    const PartialResults partials =
        split_tail(work, problem, kShape, context.device.multiprocessors, context);
    Loop<Element, kHeadSize>::launch({problem, buffers, quantised, partials}, work, counter,
                                     context);
    merge_tail(work, problem, kShape, buffers, partials, context);
  });
  return true;
}

template <class Element, int kHeadSize>
struct Sm90Loop {
  static constexpr gpu::TileShape kShape = sm90::Fp8Variant<kHeadSize, Plain>::shape();

  static void launch(const fp8::Call<kHeadSize>& call, const gpu::WorkList& work, int* counter,
                     const Context& context) {
    const TensorMap queries = map_of(call.problem, Side::kQueries, call.buffers.query,
                                     call.problem.query_layout(), kShape.held, context);
    with_variant(
        sm90::Fp8Features{}, [&](auto features) { return features.serves(call.problem); },
        [&]<class Features>(Features) {
          context.launch_persistent<sm90::Fp8Forward<Element, kHeadSize, Features>>(
              work.size(), {queries, call, share_out(work, counter, context)});
        });
  }
};

template <class Element, int kHeadSize>
struct Sm100Loop {
  using Tiles = sm100::ForwardTiles<Element, Float8,
                                    sm100::Heads<kHeadSize, fp8::kValueSize<kHeadSize>>, Patterned>;
  static constexpr gpu::TileShape kShape = Tiles::shape();

  static void launch(const fp8::Call<kHeadSize>& call, const gpu::WorkList& work, int* counter,
                     const Context& context) {
    context.launch_persistent<sm100::Forward<Tiles>>(
        work.size(), {.quantised = call.quantised,
                      .problem = call.problem,
                      .buffers = call.buffers,
                      .work = work,
                      .claimed = share_out(work, counter, context).claimed,
                      .partials = call.partials});
  }
};

template <class Element, int kHeadSize>
struct Sm120Loop {
  static constexpr gpu::TileShape kShape = sm120::tile_shape();

  static void launch(const fp8::Call<kHeadSize>& call, const gpu::WorkList& work, int*,
                     const Context& context) {
    context.launch<sm120::Fp8Forward<Element, kHeadSize>>(work.size(), {call, work});
  }
};

}  // namespace

// Quantising a key costs what FP8 saves on some thousand of its scores, and a tile of queries takes
// longer to begin and to end. The batch has no say, so that it does not change a sequence's
// precision. A call that names its family gets FP8 at any length.
bool is_faster_in_16_bits(const Problem& problem, const Context& context) {
  const int least_queries = problem.widest_head() <= 64 ? 4096 : 3072, least_keys = 1536;
  if (context.chosen_family != kNoneChosen || !runs(kSm90, context.device, kNoneChosen) ||
      !kSm90Fp8Support.takes(problem)) {
    return false;
  }
  const Visibility band = problem.static_visibility();
  const int64_t queries = band.transposed().seen_by(problem.keys / 2).size();
  return queries * problem.group_size() < least_queries ||
         band.seen_by(problem.queries / 2).size() < least_keys;
}

bool sm90_fp8_forward(const Problem& problem, const ForwardBuffers& buffers, Context context) {
  return launch<Sm90Loop>(problem, buffers, context);
}

bool sm100_fp8_forward(const Problem& problem, const ForwardBuffers& buffers, Context context) {
  return launch<Sm100Loop, decltype(fp8::HeadSizes{} + TypeList<HeadSize<192>>{})>(problem, buffers,
                                                                                   context);
}

bool sm120_fp8_forward(const Problem& problem, const ForwardBuffers& buffers, Context context) {
  return launch<Sm120Loop>(problem, buffers, context);
}

}  // namespace jax_attn::cuda
