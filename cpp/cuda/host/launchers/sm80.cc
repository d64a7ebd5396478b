// The launches of the portable family.

#include "cuda/device/sm80/config.h"
#include "cuda/host/launchers/launchers.h"
#include "cuda/host/launchers/passes.h"
#include "cuda/host/launchers/variants.h"

namespace jax_attn::cuda {

namespace {

using sm80::Pass;

template <class Tiles>
bool fits(const Problem& problem, const Device& device) {
  return holds<Tiles>(problem) && (!Tiles::kStagesBias || problem.has_aligned_bias()) &&
         Tiles::kSharedBytes <= device.block_shared_bytes;
}

template <Pass kPass, class Math>
constexpr auto all_variants() {
  return sm80::variants_of<kPass, Math>() + sm80::per_call_variants_of<kPass, Math>();
}

template <Pass kPass, class Visit>
void with_tiles(const Problem& problem, const Device& device, Visit visit) {
  with_arithmetic(problem, [&]<class Math>(Math) {
    with_variant(
        all_variants<kPass, Math>(),
        [&]<class Tiles>(Tiles) { return fits<Tiles>(problem, device); }, visit);
  });
}

template <class Tiles>
gpu::WorkList work_list_for(const Problem& problem, Context& context) {
  const int bytes =
      (problem.head_size + problem.value_head_size) * sizeof(typename Tiles::Element) +
      (Tiles::kSumsQueries ? Tiles::kHeadSize * sizeof(float) : 0);
  return make_work_list(
      problem,
      {.shape = Tiles::shape(),
       .token_bytes = bytes,
       .heads_per_item = Tiles::kSide == Side::kKeys ? problem.group_size() : 1,
       .anchor = Tiles::kSumsQueries ? gpu::Anchor::kSequence : gpu::Anchor::kBand},
      context);
}

template <class Tiles>
void launch_backward(const Problem& problem, const BackwardBuffers& buffers,
                     passes::StatisticsArrays statistics, Context context,
                     OnlyIf<Tiles::kSumsQueries, sm80::QuerySumArray> sums = {}) {
  const gpu::WorkList work = work_list_for<Tiles>(problem, context);
  context.launch<sm80::Backward<Tiles>>(work.size(), {problem, buffers, statistics, work, sums});
}

template <class Tiles>
void launch_one_pass(const Problem& problem, const BackwardBuffers& buffers, Context context) {
  const passes::StatisticsArrays statistics = prepare_backward(problem, buffers, context);
  const auto fragments = gpu::checked_groups<sm80::QuerySumArray::Fragments>(
      problem, Side::kQueries, all_heads(problem));
  const int64_t floats = all_heads(problem) * fragments.per_plane * warp::kRows * Tiles::kHeadSize;
  const sm80::QuerySumArray sums{context.cleared(context.workspace.take<float>(floats), floats),
                                 fragments};
  launch_backward<Tiles>(problem, buffers, statistics, context, sums);

  const int slots = TileSlots{problem, Side::kQueries, Tiles::kStreamed}.count();
  context.launch<sm80::FinishQueryGradient<Tiles>>(all_heads(problem) * slots,
                                                   {problem, sums, buffers, slots});
  sum_further_gradients(problem, buffers, statistics, context);
}

// The sums of dQ pad each packed sequence to whole fragments, and memory is to follow the tokens.
bool pads_too_much(const Problem& problem) {
  return int64_t{problem.sequences_per_entry()} * (warp::kRows - 1) > problem.queries / 8 + 1024;
}

}  // namespace

void sum_capture_gradients(const Problem& problem, const BackwardBuffers& buffers,
                           passes::StatisticsArrays statistics, Context context) {
  with_arithmetic(problem, [&]<class Math>(Math) {
    with_variant(
        sm80::per_call_variants_of<Pass::kCaptureGradients, Math>(),
        [&]<class Tiles>(Tiles) { return holds<Tiles>(problem); },
        [&]<class Tiles>(Tiles) {
          const gpu::WorkList work = work_list_for<Tiles>(problem, context);
          context.launch<sm80::SumCaptureGradients<Tiles>>(
              work.size(), {problem, buffers, statistics, work, {}});
        });
  });
}

bool sm80_stages_bias(const Problem& problem) {
  using Tiles = sm80::Tiles<Pass::kForward, mma::Arithmetic<BFloat16>, Biased, 64>;
  return holds<Tiles>(problem) && problem.has_aligned_bias();
}

bool sm80_forward(const Problem& problem, const ForwardBuffers& buffers, Context context) {
  with_tiles<Pass::kForward>(problem, context.device, [&]<class Tiles>(Tiles) {
    using Kernel = sm80::Forward<Tiles>;
    sm80::ForwardParams params{problem, buffers, work_list_for<Tiles>(problem, context), {}};
    if constexpr (Tiles::kSplitsTail) {
      const int resident =
          lesser(Tiles::kResidentBlocks, context.device.resident_blocks(Kernel::kSharedBytes));
      params.partials = split_tail(params.work, problem, Tiles::shape(),
                                   context.device.multiprocessors * resident, context);
    }
    context.launch<Kernel>(params.work.size(), params);
    merge_tail(params.work, problem, Tiles::shape(), buffers, params.partials, context);
  });
  return true;
}

bool sm80_one_pass_backward(const Problem& problem, const BackwardBuffers& buffers,
                            Context context) {
  if (pads_too_much(problem)) return false;
  bool is_launched = false;
  with_narrow_element(problem.element_type, [&]<class Element>(Element) {
    with_first(
        all_variants<Pass::kAllGradients, mma::Arithmetic<Element>>(),
        [&]<class Tiles>(Tiles) { return fits<Tiles>(problem, context.device); },
        [&]<class Tiles>(Tiles) {
          const auto launch = [&](Context own) { launch_one_pass<Tiles>(problem, buffers, own); };
          is_launched = context.has_room_for(launch);
          if (is_launched) launch(context);
        });
  });
  return is_launched;
}

bool sm80_two_pass_backward(const Problem& problem, const BackwardBuffers& buffers,
                            Context context) {
  const passes::StatisticsArrays statistics = prepare_backward(problem, buffers, context);
  const auto launch = [&]<class Tiles>(Tiles) {
    launch_backward<Tiles>(problem, buffers, statistics, context);
  };
  with_tiles<Pass::kKeyGradient>(problem, context.device, launch);
  with_tiles<Pass::kQueryGradient>(problem, context.device, launch);
  sum_further_gradients(problem, buffers, statistics, context);
  return true;
}

bool sm80_tangent(const Problem& problem, const TangentBuffers& buffers, Context context) {
  with_arithmetic(problem, [&]<class Math>(Math) {
    with_variant(
        sm80::variants_of<Pass::kTangent, Math>(),
        [&]<class Tiles>(Tiles) { return holds<Tiles>(problem); },
        [&]<class Tiles>(Tiles) {
          const gpu::WorkList work = work_list_for<Tiles>(problem, context);
          context.launch<sm80::Tangent<Tiles>>(work.size(), {problem, buffers, work});
        });
  });
  return true;
}

}  // namespace jax_attn::cuda
