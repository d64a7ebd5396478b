// The Blackwell backward pass: one kernel for all three gradients, and the passes around it.
#include "core/centring.h"
#include "cuda/fp8/tiles.h"
#include "cuda/passes/planning.h"
#include "cuda/sm100/attention.h"
#include "cuda/sm100/backward_movers.h"
#include "cuda/sm100/backward_products.h"
#include "cuda/sm100/backward_softmax.h"

namespace jax_attn::sm100 {

template <class Tiles>
JAX_ATTN_DEVICE void run_single_warp(const BackwardParams<Tiles>& params,
                                     BackwardStorage<Tiles>& shared, int own_warp) {
  using Roles = BackwardRoles;
  const BackwardMovers<Tiles> movers(params, shared);
  if (own_warp == Roles::kMatrixWarp) {
    if (block_rank<Tiles::kBlocks>() == 0) BackwardProducts<Tiles>(shared).run();
  } else if (own_warp == Roles::kStatisticsWarp) {
    movers.load_statistics();
  } else if (own_warp == Roles::kLoadingWarp) {
    if (ptx::elect_one()) movers.load_tiles();
  } else if constexpr (Tiles::kBlocks > 1) {
    if (ptx::elect_one()) movers.exchange_d_scores();
  }
  ptx::sync_warp();
}

// A block, or a pair, takes one tile of keys. The hardware starts them in the list's order.
template <class Tiles>
__global__ void __launch_bounds__(BackwardRoles::kThreads, 1)
    backward_kernel(const __grid_constant__ BackwardParams<Tiles> params) {
  using Roles = BackwardRoles;
  using Storage = BackwardStorage<Tiles>;
  if (ptx::thread_index() == Roles::kLoadingWarp * warp::kThreads) {
    ptx::shared_storage<Storage>().plan = params.work.template plan<true>(
        params.problem, Tiles::shape(), ptx::block_index() / Tiles::kBlocks);
  }
  run_block<Tiles::kBlocks, Storage>([&](Storage& shared) {
    const int own_warp = warp::index(), group = own_warp / kGroupWarps;
    if (group < Roles::kDrainingGroup) {
      ptx::grow_registers<Roles::kSoftmaxRegisters>();
      BackwardSoftmax<Tiles>(params, shared, group).run();
    } else if (group == Roles::kDrainingGroup) {
      ptx::shrink_registers<Roles::kDrainingRegisters>();
      BackwardMovers<Tiles>(params, shared).drain_d_query();
    } else {
      ptx::shrink_registers<Roles::kOtherRegisters>();
      if (shared.plan.steps > 0) run_single_warp(params, shared, own_warp);
    }
  });
}

template <class Tiles>
struct FinishingParams {
  Problem problem;
  QuerySums<Tiles> sums;
  BackwardBuffers buffers;
  int slots;
};

// Corrects, scales and rounds dQ. A block takes one tile, and each thread what one had of it.
template <class Tiles>
__global__ void __launch_bounds__(Tiles::kBlocks* kTensorLanes)
    finishing_kernel(const __grid_constant__ FinishingParams<Tiles> params) {
  using Sums = QuerySums<Tiles>;
  const Problem& problem = params.problem;
  const int plane = ptx::block_index() / params.slots, batch = plane / problem.query_heads,
            head = plane % problem.query_heads;
  const HeldTile tile = Sums::slots(problem).tile_in(batch, ptx::block_index() % params.slots);
  const int rank = ptx::thread_index() / kTensorLanes,
            query = tile.rows.begin + Sums::query(rank, own_lane());
  if (!Interval{0, tile.sequence.queries.size()}.contains(query)) return;

  const bool is_live = query < tile.sequence.live(Side::kQueries);
  using Element = typename Tiles::Element;
  const CentredRow centred(problem, params.buffers, tile.sequence, head, query);
  const Element* const centre = centred.centre<Element>();
  const float excess = centre ? centred.excess() : 0.0f;
  const float factor = params.buffers.query_gradient_factor(problem, batch);
  auto* const row = static_cast<Element*>(params.buffers.d_query) +
                    problem.query_layout().offset(batch, tile.sequence.queries.begin + query, head);
#pragma unroll
  for (int first = 0; first < Tiles::kPanel; first += kRun) {
    const int channel = Sums::first_channel(own_lane()) + first;
    store_run(row + channel, problem.head_size - channel, [&](int i) {
      if (!is_live) return 0.0f;
      const float4* const sums = params.sums.at(problem, tile.sequence, head, query, channel + i);
      const float offset =
          centre ? warp::Run<Element, 8>::at(centre + channel + i - i % 8)[i % 8] : 0.0f;
      return (warp::Run<float, 4>::at(&sums->x)[i % 4] - excess * offset) * factor;
    });
  }
}

namespace {

template <class Tiles>
void launch(const Problem& problem, const BackwardBuffers& buffers,
            cuda::StatisticsArrays statistics, QuerySums<Tiles> sums, cuda::LaunchContext context) {
  const auto map = [&](const void* data, Layout layout, int rows = kTile) {
    return cuda::make_tensor_map(data, layout, rows, problem.is_packed());
  };
  const auto maps = [&](const void* data, Layout layout) {
    return StreamedMaps{map(data, layout, kTile / Tiles::kBlocks), map(data, layout)};
  };
  constexpr int kTokenBytes = Tiles::kHead * (2 * sizeof(typename Tiles::Element) + sizeof(float));
  const BackwardParams<Tiles> params{
      .key = map(buffers.key, problem.key_layout().with_batch(problem.key_batch)),
      .value = map(buffers.value, problem.value_layout().with_batch(problem.key_batch)),
      .query = maps(buffers.query, problem.query_layout()),
      .d_out = maps(buffers.d_out, problem.out_layout()),
      .problem = problem,
      .buffers = buffers,
      .statistics = statistics,
      .work = cuda::plan_work(
          problem, {Tiles::shape(), kTokenBytes, problem.group_size(), gpu::Anchor::kSequence},
          context),
      .sums = sums};
  cuda::launch("the sm100 backward kernel", backward_kernel<Tiles>,
               {.blocks = gpu::checked_work_count(int64_t{params.work.size()} * Tiles::kBlocks),
                .threads = BackwardRoles::kThreads,
                .shared_bytes = sizeof(BackwardStorage<Tiles>),
                .cluster_blocks = Tiles::kBlocks},
               context.stream, params);
}

template <class Tiles>
bool try_with(const Problem& problem, const BackwardBuffers& buffers,
              cuda::StatisticsArrays statistics, cuda::LaunchContext context) {
  using Sums = QuerySums<Tiles>;
  if (!context.workspace.has_room_for<float4>(Sums::count(problem))) return false;
  const Sums sums{context.workspace.take<float4>(Sums::count(problem))};
  cuda::fill_with_zeros(sums.vectors, Sums::count(problem) * sizeof(float4), context.stream);
  launch<Tiles>(problem, buffers, statistics, sums, context);

  const int slots = Sums::slots(problem).count();
  cuda::launch("the kernel that finishes dQ", finishing_kernel<Tiles>,
               {gpu::checked_work_count(int64_t{problem.batch} * problem.query_heads * slots),
                Tiles::kBlocks * kTensorLanes},
               context.stream, FinishingParams<Tiles>{problem, sums, buffers, slots});
  return true;
}

}  // namespace

bool try_backward(const Problem& problem, const BackwardBuffers& buffers,
                  cuda::StatisticsArrays statistics, cuda::LaunchContext context) {
  bool is_launched = false;
  fp8::with_element_and_head_size(problem, [&]<class Element, class Head>(Element, Head) {
    is_launched =
        try_with<BackwardTiles<Element, Head::value>>(problem, buffers, statistics, context);
  });
  return is_launched;
}

}  // namespace jax_attn::sm100
