// The tiles and variants of the Hopper backward kernel. docs/architecture.md explains its loop.
#pragma once

#include "cuda/device/sm90/config.h"

namespace jax_attn::sm90 {

using BackwardRoles = Roles<2>;

// The registers bound the tiles: dK and dV stay there, beside two tiles of scores.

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
struct Backward80 : BackwardUpTo128<80> {};
struct Backward96 : BackwardUpTo128<96> {};
struct Backward128 : BackwardUpTo128<128> {};

// Where all queries of a sequence can share a centre, the keys' second stage holds them less that
// centre instead. See centring.h.
template <class Tiles>
struct WithCentredKeys : Tiles {
  static constexpr bool kCentresKeys = true;
  static constexpr int kHeldStages = 1;
};

// For short sequences, a block takes all tiles of a key head in turn. Its sums of dQ are then its
// own, and stay in L2. See whole_heads.h.
template <class Tiles>
struct WithWholeHeads : WithCentredKeys<Tiles> {
  static constexpr bool kTakesWholeHeads = true;
};

// Of the sums of one tile of queries: each consumer has 64 by 64 floats.
inline constexpr int kWholeHeadTileVectors =
    BackwardRoles::kConsumers * kWarpgroupRows * kPanelColumns / 4;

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

// A call takes the first that fits it.
using BackwardVariants =
    TypeList<Variant<WithWholeHeads<Backward64>>, Splitting<Variant<WithCentredKeys<Backward64>>>,
             Variant<Backward64Lean, Patterned>, Variant<Backward64Lean, Dropping>,
             Variant<Backward64Lean, General>, Variant<WithWholeHeads<Backward80>>,
             Variant<WithWholeHeads<Backward96>>, Splitting<Variant<WithCentredKeys<Backward96>>>,
             Variant<WithWholeHeads<Backward128>>, Splitting<Variant<WithCentredKeys<Backward128>>>,
             Variant<Backward128, Patterned>, Variant<Backward128, Capped>,
             Variant<Backward128, Dropping>, Variant<Backward128, General>, Variant<Backward192>,
             Variant<Backward256>, Variant<Backward256, Capped>, Variant<Backward256, General>>;

// Likewise for a reproducible call, which then runs the kernel for dQ that goes with it.
using KeyGradientVariants =
    TypeList<Variant<KeyGradients<Backward64>>, Variant<KeyGradients<Backward64Lean>, General>,
             Variant<KeyGradients<Backward128>>, Variant<KeyGradients<Backward128>, General>>;

using PerCallBackwardVariants =
    TypeList<Variant<Backward64Lean, PerCall>, Variant<Backward128, PerCall>,
             Variant<Backward256, PerCall>>;
using PerCallKeyGradientVariants = TypeList<Variant<KeyGradients<Backward64Lean>, PerCall>,
                                            Variant<KeyGradients<Backward128>, PerCall>>;

template <class KeyTiles>
using QueryGradientFor = Variant<QueryGradient<KeyTiles::kHeadSize>, typename KeyTiles::Features>;

}  // namespace jax_attn::sm90
