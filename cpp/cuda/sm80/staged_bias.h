// A step's tile of the bias in shared memory, where it arrives a step ahead like the other tiles.
#pragma once

#include <cstdint>

#include "cuda/sm80/shared_tile.h"
#include "cuda/warp/bias.h"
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
  class Feed {
   public:
    JAX_ATTN_DEVICE Feed(const Problem& problem, const gpu::Plan& plan, int head)
        : feed_(source(problem, plan, head)) {}

    template <bool kRagged>
    JAX_ATTN_DEVICE void start(StagedBias& stage, gpu::Step step) const {
      feed_.template start<kRagged>(stage.tile_, kHoldsKeys ? step.first : 0,
                                    kHoldsKeys ? 0 : step.first);
    }

   private:
    JAX_ATTN_DEVICE static warp::GlobalRows<const Element> source(const Problem& problem,
                                                                  const gpu::Plan& plan, int head) {
      const Broadcast& shape = problem.bias.shape;
      const warp::GlobalRows<const Element> plane{static_cast<const Element*>(problem.bias.data) +
                                                      shape.plane_offset(plan.sequence.batch, head),
                                                  shape.row_stride(),
                                                  plan.sequence.visibility.live_rows(),
                                                  {0, problem.keys}};
      return kHoldsKeys ? plane.from(0, plan.first_row) : plane.from(plan.first_row);
    }

    FeedOf<Tile, Tiles::kThreads> feed_;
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
JAX_ATTN_DEVICE auto bias_feed(const Problem& problem, const gpu::Plan& plan, int head) {
  if constexpr (Tiles::kStagesBias) {
    return typename StagedBias<Tiles>::Feed(problem, plan, head);
  } else {
    return Absent{};
  }
}

}  // namespace jax_attn::sm80
