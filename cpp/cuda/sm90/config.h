// Tile sizes of the Hopper kernels. docs/architecture.md explains the loops that they shape.
#pragma once

#include "core/sequence.h"
#include "cuda/sm90/warpgroup.h"
#include "gpu/features.h"
#include "gpu/work_list.h"

namespace jax_attn::sm90 {

inline constexpr int kMaxSharedBytes = 227 * 1024;

// A block of one producer warpgroup, which gives its registers away, and the consumers.
template <int kConsumerCount, int kClusterBlocksT = 1>
struct Roles {
  static_assert(kConsumerCount == 2 || kConsumerCount == 3, "the registers are shared out by hand");

  static constexpr int kConsumers = kConsumerCount, kClusterBlocks = kClusterBlocksT;
  static constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
  static constexpr int kThreads = (1 + kConsumers) * kWarpgroupThreads;
  static constexpr int kProducerRegisters = kConsumers == 2 ? 24 : 32;
  static constexpr int kConsumerRegisters = kConsumers == 2 ? 240 : 160;
};

// What all tiles have unless they say otherwise.
template <int kHeadSizeT, int kValueSizeT = kHeadSizeT>
struct Heads {
  static constexpr int kHeadSize = kHeadSizeT, kValueSize = kValueSizeT;
  static constexpr Side kSide = Side::kQueries;  // that is held
  static constexpr int kClusterBlocks = 1;
  static constexpr bool kStagesBias = false, kCentresKeys = false;
};

// TMA cannot repeat a row.
inline bool can_stage_bias(const Problem& problem) {
  return problem.has_aligned_bias() && problem.bias.shape.rows == problem.queries;
}

// What a kernel is instantiated for. A head smaller than its tile is filled with zeros by TMA.
template <class Tiles, class FeaturesT = gpu::Plain>
struct Kernel : Tiles {
  using Features = FeaturesT;
  static constexpr bool kSplitsTail = false;

  static bool serves(const Problem& problem) {
    return problem.head_size <= Tiles::kHeadSize && problem.value_head_size <= Tiles::kValueSize &&
           Features::serves(problem) && (!Tiles::kStagesBias || can_stage_bias(problem)) &&
           !(Tiles::kCentresKeys && problem.is_part);
  }
};

// A forward kernel that also takes parts of items. Its end costs every item a little more.
template <class Whole>
struct Splitting : Whole {
  static constexpr bool kSplitsTail = true;
};

// A forward kernel whose blocks work in pairs; see pairing.h.
template <class Single>
struct Paired : Splitting<Single> {
  static constexpr int kClusterBlocks = 2;
};

template <class Tiles>
inline constexpr bool kIsPaired = Tiles::kClusterBlocks == 2;

template <class Tiles>
inline constexpr bool kMayHaveMap = Tiles::Features::may_have(gpu::kPattern);

template <class Tiles>
JAX_ATTN_INLINE constexpr gpu::TileShape shape_of() {
  return {Tiles::kSide, Tiles::kHeld, Tiles::kStreamed};
}

// Forward tiles. A consumer holds 64 of the queries.

template <int kHeadSize, int kValueSize = kHeadSize>
struct Forward : Heads<kHeadSize, kValueSize> {
  static constexpr bool kQueryInRegisters = false;
};

// Below head size 128 the exponentials take about as long as the products, so a third consumer
// pays. This is the least that it gains, for each row of a tile, real or not.
inline constexpr float kThirdConsumerGain = 1.14f;

struct Forward64 : Forward<64> {
  static constexpr int kHeld = 192, kStreamed = 128, kStages = 3, kHeldStages = 2;
};

// For sequences that would leave much of a 192-row tile empty.
struct Forward64Short : Forward<64> {
  static constexpr int kHeld = 128, kStreamed = 128, kStages = 4, kHeldStages = 2;
};

// For short sequences that these cover in as many steps, with an eighth fewer exponentials.
struct Forward64Narrow : Forward64Short {
  static constexpr int kStreamed = 112;
};

struct Forward96 : Forward<96> {
  static constexpr int kHeld = 192, kStreamed = 96, kStages = 3, kHeldStages = 1;
};

// Queries in registers spare a fifth of the traffic in shared memory, and so some power.
struct Forward128 : Forward<128> {
  static constexpr int kHeld = 128, kStreamed = 128, kStages = 3, kHeldStages = 1;
  static constexpr bool kQueryInRegisters = true;
};

// Leaves those registers to the features.
struct Forward128Lean : Forward128 {
  static constexpr bool kQueryInRegisters = false;
};

struct Forward192 : Forward<192, 128> {
  static constexpr int kHeld = 128, kStreamed = 128, kStages = 2, kHeldStages = 1;
};

// The widest key tile that fits twice.
struct Forward256 : Forward<256> {
  static constexpr int kHeld = 128, kStreamed = 80, kStages = 2, kHeldStages = 1;
};

// A tile of the bias comes with each tile of keys, and leaves room for two stages.
template <int kHeadSize>
struct ForwardWithBias : Forward<kHeadSize> {
  static constexpr bool kStagesBias = true;
  static constexpr int kHeld = kHeadSize <= 64 ? 192 : 128, kStreamed = 128;
  static constexpr int kStages = 2, kHeldStages = kHeadSize <= 64 ? 2 : 1;
};

// In FP8 the exponentials take as long as the products at every head size, hence three consumers.
template <int kHeadSize>
struct ForwardFp8 : Heads<kHeadSize> {
  static constexpr int kHeld = 192, kStreamed = 128, kStages = kHeadSize == 64 ? 4 : 3;
  static constexpr bool kQueryInRegisters = kHeadSize == 64;
  // Of a thread's 32. The next warp needs time to get going, so the turn passes before the end.
  static constexpr int kColumnsInTurn = 24;
  // At worst a sum loses 0.2% for each tile in it. A promotion costs as much as a third of a tile.
  static constexpr int kTilesBetweenPromotions = 7;
};

// Backward tiles. The registers bound them: dK and dV stay there, beside two tiles of scores.

template <int kHeadSize, int kValueSize = kHeadSize>
struct AllGradients : Heads<kHeadSize, kValueSize> {
  static constexpr Side kSide = Side::kKeys;
  static constexpr bool kOneSided = false;
  static constexpr bool kOneScoreTile = false;
};

struct Backward64 : AllGradients<64> {
  static constexpr int kHeld = 128, kStreamed = 128, kStages = 3, kHeldStages = 2;
  static constexpr bool kPreloadStatistics = false;
};

// Leaves registers to the features.
struct Backward64Lean : Backward64 {
  static constexpr int kStreamed = 96;
  static constexpr bool kPreloadStatistics = true;
};

template <int kHeadSize>
struct BackwardUpTo128 : AllGradients<kHeadSize> {
  static constexpr int kHeld = 128, kStreamed = 64, kStages = 3, kHeldStages = 2;
  static constexpr bool kPreloadStatistics = true;
};
struct Backward96 : BackwardUpTo128<96> {};
struct Backward128 : BackwardUpTo128<128> {};

// Where all queries of a sequence can share a centre, the keys' second stage holds them less that
// centre instead. See backward_centring.h.
template <class Tiles>
struct WithCentredKeys : Tiles {
  static constexpr bool kCentresKeys = true;
  static constexpr int kHeldStages = 1;
};

// The gradients leave room for only one tile of scores, so dS is made from the rounded P.
struct Backward192 : AllGradients<192, 128> {
  static constexpr bool kOneScoreTile = true;
  static constexpr int kHeld = 128, kStreamed = 64, kStages = 2, kHeldStages = 1;
  static constexpr bool kPreloadStatistics = false;
};

struct Backward256 : AllGradients<256> {
  static constexpr int kHeld = 64, kStreamed = 64, kStages = 2, kHeldStages = 1;
  static constexpr bool kPreloadStatistics = true;
};

// A reproducible backward pass is two kernels that each give only the held side's gradients.

template <class Tiles>
struct KeyGradients : Tiles {
  static constexpr bool kOneSided = true;
};

template <int kHeadSize>
struct QueryGradient : Heads<kHeadSize> {
  static constexpr int kHeld = 128, kStreamed = 96;
  static constexpr int kStages = 3, kHeldStages = kHeadSize == 64 ? 2 : 1;
  static constexpr bool kOneSided = true, kPreloadStatistics = false;
};

// The product of adaln_swiglu. A tile has `kColumns` of the gate, and as many of the up projection.
struct SwigluTiles {
  static constexpr int kRows = 128, kColumns = 128, kStages = 4, kClusterBlocks = 2;
  static constexpr int kExactSteps = 8;  // that FP8 tensor cores may sum by themselves
};

}  // namespace jax_attn::sm90
