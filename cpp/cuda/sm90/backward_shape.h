// How the backward pass divides a step between two warpgroups, and the scratch data that its
// kernels pass on.
#pragma once

#include <cstdint>

#include "core/buffers.h"
#include "core/slots.h"
#include "cuda/sm90/config.h"
#include "cuda/sm90/register_tile.h"

namespace jax_attn::sm90 {

using BackwardRoles = Roles<2>;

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
  static constexpr int kVectorQueries = 8, kVectors = kQueries / kVectorQueries;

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

// dQ of two neighbouring queries in four channels, in fp32. A vector is what a thread holds: both
// queries of one channel, and then of the channel eight further on. The pairs of a head follow one
// another in a plane for those channels. So a quarter of a warp adds to 128 bytes in a row wherever
// its sequence begins, and the epilogue kernel puts the elements in their places.
struct alignas(32) QueryGradientSector {
  static constexpr int kChannels = 4, kVectors = 2;

  float4 vectors[kVectors];
};

// The RowStatistics of four queries, and perhaps their dropout words, aligned for a bulk copy.
template <bool kWithWords>
struct alignas(16) StatisticsGroup {
  static constexpr int kQueries = 4, kArrays = kWithWords ? 3 : 2;
  static constexpr int kNormaliser = 0, kDelta = 1, kWord = 2;

  float values[kArrays][kQueries];

  JAX_ATTN_DEVICE void set(int query, RowStatistics statistics, uint32_t word = 0) {
    values[kNormaliser][query] = statistics.normaliser;
    values[kDelta][query] = statistics.delta;
    if constexpr (kWithWords) values[kWord][query] = ptx::float_from(word);
  }
};

template <int kQueries, int kHeadSize, bool kWithWords>
struct BackwardScratch {
  static constexpr int kTile = kQueries, kChannels = kHeadSize;
  static constexpr bool kHasWords = kWithWords;
  using Statistics = StatisticsGroup<kWithWords>;
  using StatisticsGroups = RowGroups<Statistics::kQueries>;
  using Pairs = RowGroups<2, kHeadSize / QueryGradientSector::kChannels>;

  Statistics* statistics;
  QueryGradientSector* query_gradient;  // null in a reproducible call
  StatisticsGroups statistics_groups;
  Pairs pairs;

  // dK and dV in fp32, where several blocks add to one key head; null otherwise.
  float* key_gradient;
  float* value_gradient;

  // Where channel `first + quad` begins, for a multiple of 16 and a quad below 8.
  JAX_ATTN_DEVICE int plane_of(uint32_t first, uint32_t quad) const {
    using Sector = QueryGradientSector;
    return (first / Sector::kChannels + quad / Sector::kVectors) * pairs.per_plane;
  }

  JAX_ATTN_DEVICE float4* vector(int sector, uint32_t quad) const {
    return &query_gradient[sector].vectors[quad % QueryGradientSector::kVectors];
  }
};

template <class Tiles>
using ScratchFor =
    BackwardScratch<Tiles::kStreamed, Tiles::kHeadSize, Tiles::Features::may_have(gpu::kDropout)>;

}  // namespace jax_attn::sm90
