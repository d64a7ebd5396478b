// How the backward pass divides a step between two warpgroups, and the scratch data that its
// three kernels pass on.
#pragma once

#include <cstdint>

#include "core/problem.h"
#include "core/tiling.h"
#include "cuda/sm90/config.h"
#include "cuda/sm90/register_tile.h"

namespace jax_attn::sm90 {

using BackwardRoles = Roles<2>;

// Every product has keys or head channels for rows, and is cut so that each warpgroup gets 64 rows.
template <class Tiles>
struct BackwardShape {
  static constexpr int kConsumers = BackwardRoles::kConsumers;

  // A warpgroup has 64 keys of its own where their dK and dV fit its registers. Otherwise both
  // work on the same 64 keys, and each takes half of the scores and half of the channels.
  static constexpr bool kSharedKeys = Tiles::kKeyTile == kWarpgroupRows;
  static_assert(kSharedKeys || Tiles::kKeyTile == kConsumers * kWarpgroupRows);
  static constexpr int kScoreColumns = Tiles::kQueryTile / (kSharedKeys ? kConsumers : 1);
  static constexpr int kChannels = Tiles::kHeadSize / (kSharedKeys ? kConsumers : 1);

  // dQ is computed transposed, in parts of 64 channels. A single panel is halved by queries.
  static constexpr bool kSharedPanel = Tiles::kHeadSize == kPanelColumns;
  static constexpr int kParts = kSharedPanel ? 1 : Tiles::kHeadSize / kPanelColumns / kConsumers;
  static constexpr int kPartQueries = Tiles::kQueryTile / (kSharedPanel ? kConsumers : 1);
  using QueryGradientPart = Accumulator<kPartQueries>;

  JAX_ATTN_DEVICE static int first_key(int consumer) {
    return kSharedKeys ? 0 : consumer * kWarpgroupRows;
  }
  JAX_ATTN_DEVICE static int first_score_column(int consumer) {
    return kSharedKeys ? consumer * kScoreColumns : 0;
  }
  JAX_ATTN_DEVICE static int first_channel(int consumer) {
    return kSharedKeys ? consumer * kChannels : 0;
  }
  JAX_ATTN_DEVICE static int part_first_channel(int consumer, int part) {
    return kSharedPanel ? 0 : (consumer * kParts + part) * kPanelColumns;
  }
  JAX_ATTN_DEVICE static int part_first_query(int consumer) {
    return kSharedPanel ? consumer * kPartQueries : 0;
  }
};

// What the softmax's gradient needs of each query of a tile.
template <int kQueries>
struct alignas(16) RowStatistics {
  float log2_normaliser[kQueries];
  float delta[kQueries];  // sum(out * d_out) - d_lse
};

// A tile of dQ in fp32, in the order of the registers that hold it: every warp adds one contiguous
// run, fully coalesced, and the epilogue kernel puts the elements in their places.
template <class Tiles>
struct QueryGradientTile {
  using Shape = BackwardShape<Tiles>;
  static constexpr int kVectors = Shape::QueryGradientPart::kSize / 4;

  struct WarpRun {
    float4 vectors[Shape::kParts][kVectors][kWarpThreads];
  };
  WarpRun runs[BackwardRoles::kConsumerWarps];
};

template <class Tiles>
struct BackwardScratch {
  // One entry for each live tile of Tiling{query length, query tile}, of each head.
  RowStatistics<Tiles::kQueryTile>* statistics;
  QueryGradientTile<Tiles>* query_gradient;

  // dK and dV in fp32, where several blocks add to one key head; null otherwise.
  float* key_gradient;
  float* value_gradient;

  int* claimed;
  int tiles_per_head;

  JAX_ATTN_DEVICE int64_t tile_index(const Problem& problem, int batch, int head, int tile) const {
    return (int64_t{batch} * problem.query_heads + head) * tiles_per_head + tile;
  }
};

}  // namespace jax_attn::sm90
