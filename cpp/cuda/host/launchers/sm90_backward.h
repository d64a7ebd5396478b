// What the launchers of Hopper's backward kernels share: tensor maps, scratch data and its passes.
#pragma once

#include "cuda/device/sm90/backward/params.h"
#include "cuda/host/launchers/passes.h"

namespace jax_attn::cuda {

inline sm90::SideMaps side_maps(const Problem& problem, const BackwardBuffers& buffers, Side side,
                                int rows, const Context& context) {
  const auto map = [&](const void* data, Layout layout) {
    return map_of(problem, side, data, layout, rows, context);
  };
  if (side == Side::kQueries)
    return {map(buffers.query, problem.query_layout()), map(buffers.d_out, problem.out_layout())};
  return {map(buffers.key, problem.key_layout()), map(buffers.value, problem.value_layout())};
}

template <class Scratch>
void take_statistics_groups(Scratch& scratch, const Problem& problem, Context& context) {
  using Groups = typename Scratch::StatisticsGroups;
  scratch.statistics_groups =
      gpu::checked_groups<Groups>(problem, Side::kQueries, all_heads(problem));
  scratch.statistics = context.workspace.take<typename Scratch::Statistics>(
      all_heads(problem) * scratch.statistics_groups.per_plane);
}

// Additions that straddle cache lines slow the main kernel down. So each sequence has the slack to
// avoid that, unless that would take much memory.
template <class Scratch>
void take_query_sums(Scratch& scratch, const Problem& problem, bool may_have_slack,
                     Context& context) {
  using Sector = sm90::QueryGradientSector;
  constexpr int kLine = Sector::kLinePairs;
  const int64_t sequences = problem.sequences_per_entry();
  const int64_t planes = all_heads(problem) * Scratch::Pairs::kPlanes;
  const int64_t tight = Scratch::Pairs::in_plane(problem, Side::kQueries);
  const bool is_aligned =
      !problem.is_packed() && !problem.query_lengths && problem.queries % (2 * kLine) == 0;
  const int64_t loose = round_up<int64_t>(tight + sequences * (kLine - 1), kLine);
  const bool has_slack =
      may_have_slack && !is_aligned && 16 * (loose - tight) <= tight && planes * loose <= INT32_MAX;
  scratch.slack = has_slack ? kLine - 1 : 0;
  scratch.pairs = {gpu::checked_work_count(has_slack ? loose : tight, INT32_MAX)};
  scratch.query_gradient = context.workspace.take<Sector>(
      gpu::checked_work_count(planes * scratch.pairs.per_plane, INT32_MAX));
}

// The prologue or the epilogue.
template <class Kernel>
void launch_pass(typename Kernel::Params params, const Context& context) {
  params.slots = TileSlots{params.problem, Side::kQueries, params.scratch.kTile}.count();
  context.launch<Kernel>(all_heads(params.problem) * params.slots, params);
}

}  // namespace jax_attn::cuda
