// What the producer and the consumers of a backward block share.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/buffers.h"
#include "cuda/device/sm90/backward/params.h"
#include "cuda/device/sm90/backward/shape.h"
#include "cuda/device/sm90/side_tiles.h"
#include "cuda/device/tma/pipeline.h"
#include "cuda/device/tma/work_queue.h"

namespace jax_attn::sm90 {

// What a stage holds.
struct alignas(16) BackwardStep {
  gpu::Step place;
  int head;
  int first_pair;  // of the head's queries in this sequence, among the sums of dQ
};

// The idle warps of the producer's warpgroup that have one of the jobs of centring.h.
template <class Tiles>
inline constexpr int kSubtractingWarps = Tiles::kCentresKeys ? 2 : 0;

template <class Tiles>
inline constexpr int kSummingWarps = Tiles::kOneSided || Tiles::kCentresKeys ? 0
                                     : Tiles::kStreamed % 3 == 0             ? 3
                                                                             : 2;

// The barriers around the tiles of P and dS that the warpgroups write for one another.
//
// Two buffers need no second barrier. A warp announces a step only when its products on the step
// before have finished, so whoever has awaited a step may write the next one's buffer. The warps
// that only read dS announce their steps too, by the same rule.
class Exchange {
 public:
  static constexpr int kBuffers = 2;

  JAX_ATTN_DEVICE static int buffer(uint32_t step) { return step % kBuffers; }

  JAX_ATTN_DEVICE void initialise(int warps) {
    for (ptx::Mbarrier& barrier : written_) ptx::mbarrier_init(barrier, warps);
  }

  JAX_ATTN_DEVICE void announce(uint32_t step) { arrive_as_warp(written_[buffer(step)]); }

  JAX_ATTN_DEVICE void await(uint32_t step) {
    ptx::mbarrier_wait(written_[buffer(step)], step / kBuffers % 2);
  }

 private:
  ptx::Mbarrier written_[kBuffers];
};

template <class Element, class Tiles>
struct BackwardStorage {
  using HeldTile = SharedTile<Element, Tiles::kHeld, Tiles::kHeadSize>;
  using Streamed = SideTiles<Element, Tiles::kStreamed, Tiles>;
  using ScoreTile = SharedTile<Element, Tiles::kStreamed, Tiles::kHeld>;
  using Statistics = typename ScratchFor<Tiles>::Statistics;
  static constexpr int kStatisticsGroups = Tiles::kStreamed / Statistics::kQueries;

  // The tile that gives dQ is needed until an item's very end. The others are free a step earlier,
  // which leaves the time to refill them.
  HeldTile held[Tiles::kHeldStages + Tiles::kCentresKeys];
  SharedTile<Element, Tiles::kHeld, Tiles::kValueSize> held_for_weights;
  Streamed streamed[Tiles::kStages];
  OnlyIf<!Tiles::kOneSided, ScoreTile[Exchange::kBuffers]> d_scores;
  OnlyIf<BackwardShape<Tiles>::kSharedRows, ScoreTile[Exchange::kBuffers]> weights;
  OnlyIf<Tiles::kSide == Side::kKeys, Statistics[Tiles::kStages][kStatisticsGroups]> statistics;
  BackwardStep steps[Tiles::kStages];

  Pipeline<Tiles::kHeldStages> held_pipeline;  // of the tile that is needed to the end
  Pipeline<1> early_pipeline;                  // of the other held tiles
  Pipeline<Tiles::kStages> pipeline;
  Exchange exchange;
  WorkQueue queue;

  JAX_ATTN_DEVICE const HeldTile& centred_keys() const { return held[Tiles::kHeldStages]; }

  JAX_ATTN_DEVICE void initialise() {
    constexpr int kWarps = BackwardRoles::kConsumerWarps;
    held_pipeline.initialise(kWarps, Tiles::kCentresKeys ? kSubtractingWarps<Tiles> : 1);
    early_pipeline.initialise(kWarps + kSubtractingWarps<Tiles>);
    pipeline.initialise(kWarps + kSummingWarps<Tiles>);
    exchange.initialise(kWarps + kSummingWarps<Tiles>);
    queue.initialise(kWarps + kSummingWarps<Tiles> + kSubtractingWarps<Tiles>);
  }
};

}  // namespace jax_attn::sm90
