// How the backward pass divides a step between two warpgroups.
#pragma once

#include "cuda/device/sm90/backward/config.h"
#include "cuda/device/sm90/register_tile.h"

namespace jax_attn::sm90 {

// Every product has held positions or head channels for rows, and each warpgroup gets 64 of them.
template <class Tiles>
struct BackwardShape {
  static constexpr int kConsumers = BackwardRoles::kConsumers;

  // A warpgroup has 64 rows of its own where their gradients fit its registers. Otherwise both
  // work on the same 64 keys, and each takes half of the scores and half of the channels.
  static constexpr bool kSharedRows = Tiles::kHeld == kWarpgroupRows;
  static_assert(kSharedRows || Tiles::kHeld == kConsumers * kWarpgroupRows);
  static constexpr int kSharers = kSharedRows ? kConsumers : 1;
  static constexpr int kScoreColumns = Tiles::kStreamed / kSharers;
  static constexpr int kChannels = Tiles::kHeadSize / kSharers;
  static constexpr int kValueChannels = Tiles::kValueSize / kSharers;

  JAX_ATTN_DEVICE static int first_row(int consumer) {
    return kSharedRows ? 0 : consumer * kWarpgroupRows;
  }
  JAX_ATTN_DEVICE static int first_score_column(int consumer) {
    return kSharedRows ? consumer * kScoreColumns : 0;
  }
  JAX_ATTN_DEVICE static int first_channel(int consumer) {
    return kSharedRows ? consumer * kChannels : 0;
  }
};

// Where keys are held, dQ is computed transposed, a panel of 64 channels at a time. Each warpgroup
// takes its share of whole panels, and half of the queries of a panel that is left over.
template <int kHeadSize>
inline constexpr int kQueryGradientParts = (panels_for(kHeadSize) + 1) / BackwardRoles::kConsumers;

template <int kTileQueries, int kHeadSize, int kIndex>
struct QueryGradientPart {
  static constexpr int kConsumers = BackwardRoles::kConsumers;
  static constexpr bool kIsHalf = kIndex == panels_for(kHeadSize) / kConsumers;
  static constexpr int kQueries = kTileQueries / (kIsHalf ? kConsumers : 1);

  Accumulator<kQueries> sums;

  JAX_ATTN_DEVICE static int first_channel(int consumer) {
    return (kIndex * kConsumers + (kIsHalf ? 0 : consumer)) * kPanelColumns;
  }
  JAX_ATTN_DEVICE static int first_query(int consumer) { return kIsHalf ? consumer * kQueries : 0; }

  // Whether this warp has any, where the head ends within a panel.
  JAX_ATTN_DEVICE static bool has_channels(int consumer) {
    return kHeadSize % kPanelColumns == 0 || first_channel(consumer) + warp_first_row() < kHeadSize;
  }
};

}  // namespace jax_attn::sm90
