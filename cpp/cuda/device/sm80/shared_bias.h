// The backward pass with a bias that many entries of the batch share, as a pair bias or T5's is.
//
// A block is several teams of the one-pass kernel, which hold the same keys of different entries
// and keep in step. They read one staged tile of the bias. Their dS is in shared memory anyway, and
// its sum over the teams is added to the bias's gradient, so nothing is computed twice.
#pragma once

#include "cuda/device/sm80/backward.h"

namespace jax_attn::sm80 {

template <class Tiles>
struct SharedBiasStorage {
  BackwardStorage<Tiles> teams[SharedBiasBackward<Tiles>::kTeams];
  StagedBias<Tiles> bias[Tiles::kStages];
};

template <class Tiles>
class SharingTeam {
  using Kernel = SharedBiasBackward<Tiles>;

 public:
  // Neighbouring blocks take the tiles of one key head, which stream the same queries. Where the
  // entries run out, the spare teams repeat the last and write nothing.
  JAX_ATTN_DEVICE SharingTeam(const BackwardParams<Tiles>& params, SharedBiasStorage<Tiles>& shared)
      : params_(params), shared_(shared), index_(warp::index() / Tiles::kRowWarps) {
    const Problem& problem = params.problem;
    const int sharers = problem.bias.shape.sharers,
              per_entry = Kernel::blocks_per_entry(problem.bias.shape);
    const WorkItem item = params.work.schedule[ptx::block_index()];
    const int first = item.batch % per_entry * Kernel::kTeams;
    live_teams_ = lesser(sharers - first, Kernel::kTeams);
    if (ptx::thread_index() % Tiles::kThreads == 0) {
      const int batch = item.batch / per_entry * sharers + first + lesser(index_, live_teams_ - 1);
      storage().task =
          params.work.template task<false>(problem, Tiles::shape(), {batch, item.head, item.tile});
    }
    ptx::sync_block();
  }

  JAX_ATTN_DEVICE BackwardStorage<Tiles>& storage() const { return shared_.teams[index_]; }
  JAX_ATTN_DEVICE StagedBias<Tiles>& bias(int stage) const { return shared_.bias[stage]; }
  JAX_ATTN_DEVICE bool loads_bias() const { return index_ == Kernel::kTeams - 1; }
  JAX_ATTN_DEVICE bool is_spare() const { return index_ >= live_teams_; }

  // A map would give each team other steps.
  JAX_ATTN_DEVICE bool tests_every_score() const { return params_.problem.has_pattern(); }

  // Of the step whose dS all teams have written. A warp takes 16 of its keys.
  JAX_ATTN_DEVICE void add_bias_gradient(int head, int stage, int first_query) const {
    const int first_in_tile = ptx::held_thread_index() / warp::kThreads * warp::kRows;
    if (ptx::uniform(first_in_tile) >= Tiles::kHeld) return;
    const Broadcast& shape = params_.problem.bias.shape;
    const gpu::Task& task = storage().task;
    const int key = task.first_row + first_in_tile + held_lane() % warp::kQuadLanes * 4;
    float* const column = static_cast<float*>(params_.buffers.d_bias.data) +
                          shape.plane_offset(task.sequence.batch, head) + key;
#pragma unroll
    for (int first = 0; first < Tiles::kStreamed; first += warp::kRows) {
      float sums[2][4] = {};
#pragma unroll
      for (int team = 0; team < Kernel::kTeams; ++team) {
        if (team < live_teams_)
          shared_.teams[team].d_scores[stage].add_transposed(sums, first, first_in_tile);
      }
#pragma unroll
      for (int row = 0; row < warp::kThreadRows; ++row) {
        const int query = first_query + first + warp::fragment_row(row);
        const float run[] = {sums[0][2 * row], sums[0][2 * row + 1], sums[1][2 * row],
                             sums[1][2 * row + 1]};
#pragma unroll
        for (int i = 0; i < 4; i += ptx::kReductionWidth) {
          if ((query | key) >= 0)
            ptx::reduce_add_widest(column + int64_t{query} * shape.columns + i, run + i);
        }
      }
    }
  }

 private:
  const BackwardParams<Tiles>& params_;
  SharedBiasStorage<Tiles>& shared_;
  const int index_;
  int live_teams_;
};

template <class Tiles>
JAX_ATTN_DEVICE void run_kernel(SharedBiasBackward<Tiles>, const BackwardParams<Tiles>& params) {
  static_assert(sizeof(SharedBiasStorage<Tiles>) <= Tiles::kSharedBytes);
  const SharingTeam<Tiles> team(params, ptx::shared_storage<SharedBiasStorage<Tiles>>());
  BackwardBlock<Tiles, SharingTeam<Tiles>>(params, team.storage(), team).run();
}

}  // namespace jax_attn::sm80
