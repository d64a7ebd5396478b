// A step's tile of the bias in shared memory, where it arrives a step ahead like the other tiles.
#pragma once

#include <cstdint>

#include "cuda/device/mma/shared_tile.h"
#include "cuda/device/scores/bias.h"
#include "gpu/work_list.h"

namespace jax_attn::sm80 {

// It has queries for rows, and is read transposed where keys are held.
template <class Tiles>
class StagedBias {
  using Element = typename Tiles::Element;
  using Scores = typename Tiles::Scores;
  static constexpr bool kHoldsKeys = Tiles::kSide == Side::kKeys;

 public:
  using Tile = SharedTile<Element, kHoldsKeys ? Tiles::kStreamed : Tiles::kHeld,
                          kHoldsKeys ? Tiles::kHeld : Tiles::kStreamed>;

  // Of one head, for one held tile.
  class Loader {
   public:
    JAX_ATTN_DEVICE Loader(const Problem& problem, const gpu::Task& task, int head)
        : loader_(source(problem, task, head)) {}

    template <bool kRagged>
    JAX_ATTN_DEVICE void start(StagedBias& stage, gpu::Step step) const {
      loader_.template start<kRagged>(stage.tile_, kHoldsKeys ? step.first : 0,
                                      kHoldsKeys ? 0 : step.first);
    }

   private:
    JAX_ATTN_DEVICE static warp::GlobalRows<const Element> source(const Problem& problem,
                                                                  const gpu::Task& task, int head) {
      const Broadcast& shape = problem.bias.shape;
      const warp::GlobalRows<const Element> plane{static_cast<const Element*>(problem.bias.data) +
                                                      shape.plane_offset(task.sequence.batch, head),
                                                  shape.row_stride(),
                                                  task.sequence.visibility.live_rows(),
                                                  {0, problem.keys}};
      return kHoldsKeys ? plane.from(0, task.first_row) : plane.from(task.first_row);
    }

    LoaderOf<Tile, Tiles::kThreads> loader_;
  };

  // score -> score * scale + bias, for the fragment of the held rows from `first_row`.
  JAX_ATTN_DEVICE void add_to(Scores& scores, int first_row, float scale) const {
    const uint32_t lane = held_lane();
    warp::Operand<Element, Scores::kColumns> bias;
#pragma unroll
    for (int step = 0; step < bias.kSteps; ++step) {
      if constexpr (kHoldsKeys) {
        const auto own = tile_.cursor(lane / 16 * 8 + lane % 8, first_row / 8 + lane / 8 % 2);
        ptx::load_matrices_transposed(bias.registers[step], own.at(16 * step, 0));
      } else {
        ptx::load_matrices(bias.registers[step],
                           tile_.cursor(first_row + lane % 16, lane / 16).at(0, 2 * step));
      }
    }
    warp::add_bias(scores, bias, scale);
  }

 private:
  Tile tile_;
};

template <class Tiles>
JAX_ATTN_DEVICE auto bias_loader(const Problem& problem, const gpu::Task& task, int head) {
  if constexpr (Tiles::kStagesBias) {
    return typename StagedBias<Tiles>::Loader(problem, task, head);
  } else {
    return Absent{};
  }
}

}  // namespace jax_attn::sm80
