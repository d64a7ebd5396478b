// The Hopper forward kernel, first of three files: its tiles, its variants and its parameters.
// producer.h loads the tiles, and kernel.h has the main loop. docs/architecture.md explains it.
#pragma once

#include "core/buffers.h"
#include "core/partial_results.h"
#include "cuda/device/sm90/config.h"

namespace jax_attn::sm90 {

// A consumer holds 64 of the queries.

template <int kHeadSize, int kValueSize = kHeadSize>
struct ForwardTiles : Heads<kHeadSize, kValueSize> {
  static constexpr bool kQueryInRegisters = false;
};

// Below head size 128 the exponentials take about as long as the products, so a third consumer
// pays. This is the least that it gains, for each row of a tile, real or not.
inline constexpr float kThirdConsumerGain = 1.14f;

struct Forward64 : ForwardTiles<64> {
  static constexpr int kHeld = 192, kStreamed = 128, kStages = 3, kHeldStages = 2;
};

// For short sequences that fill those rows, but not those keys.
template <int kKeys>
struct Forward64Narrow : ForwardTiles<64> {
  static constexpr int kHeld = 192, kStreamed = kKeys, kStages = 4, kHeldStages = 3;
};

// For sequences that would leave much of a 192-row tile empty.
struct Forward64Short : ForwardTiles<64> {
  static constexpr int kHeld = 128, kStreamed = 128, kStages = 4, kHeldStages = 2;
};

// A short sequence seldom fills its tiles, and these three may cover it with less to spare.
template <class Tiles>
struct Narrow : Tiles {
  static constexpr int kStreamed = 112;
};

// Its items are brief, so the room that the keys leave holds the queries of later ones.
template <class Tiles>
struct Narrowest : Tiles {
  static constexpr int kStreamed = 80, kHeldStages = 2 * Tiles::kHeldStages;
};

// The consumers take the same 64 queries, of two heads that share their keys.
template <class Tiles>
struct TwoHeads : Tiles {
  static constexpr int kBlockHeads = 2;
};

struct Forward96 : ForwardTiles<96> {
  static constexpr int kHeld = 192, kStreamed = 96, kStages = 3, kHeldStages = 1;
};

// Queries in registers spare a fifth of the traffic in shared memory, and so some power.
template <int kHeadSize>
struct ForwardFromRegisters : ForwardTiles<kHeadSize> {
  static constexpr int kHeld = 128, kStreamed = 128, kStages = 3, kHeldStages = 1;
  static constexpr bool kQueryInRegisters = true;
};
struct Forward128 : ForwardFromRegisters<128> {};

// Vision models have heads of 72 to 96, and often too few tokens for a tile of 192.
struct Forward80Short : ForwardFromRegisters<80> {};
struct Forward96Short : ForwardFromRegisters<96> {
  static constexpr int kStages = 2, kHeldStages = 2;
};

// Leaves those registers to the features.
struct Forward128Lean : Forward128 {
  static constexpr bool kQueryInRegisters = false;
};

struct Forward192 : ForwardTiles<192, 128> {
  static constexpr int kHeld = 128, kStreamed = 128, kStages = 2, kHeldStages = 1;
};

// The widest key tile that fits twice.
struct Forward256 : ForwardTiles<256> {
  static constexpr int kHeld = 128, kStreamed = 80, kStages = 2, kHeldStages = 1;
};

// A tile of the bias comes with each tile of keys, and leaves room for two stages.
template <int kHeadSize>
struct ForwardWithBias : ForwardTiles<kHeadSize> {
  static constexpr bool kStagesBias = true;
  static constexpr int kHeld = kHeadSize <= 64 ? 192 : 128, kStreamed = 128;
  static constexpr int kStages = 2, kHeldStages = kHeadSize <= 64 ? 2 : 1;
};

// Two blocks that see the same keys form a cluster, and each reads half of them for both.
//
// That saves no cycles. But it halves the traffic from L2, and a GPU at its power limit turns that
// into a faster clock: 2 to 5% on long sequences.
template <class Single>
struct Paired : Splitting<Single> {
  static constexpr int kClusterBlocks = 2;
};

template <class Tiles>
inline constexpr bool kIsPaired = Tiles::kClusterBlocks == 2;

// How far the second block's share of an item lies from the first's: a tile of queries, or a head.
struct Pairing {
  int rows = 0;
  int heads = 0;

  JAX_ATTN_INLINE explicit operator bool() const { return rows + heads > 0; }

  JAX_ATTN_INLINE gpu::TileShape shape_of_item(gpu::TileShape of_block) const {
    return {of_block.side, of_block.held + rows, of_block.streamed};
  }
  JAX_ATTN_INLINE int heads_per_item() const { return 1 + heads; }

  JAX_ATTN_INLINE gpu::Task share_of(gpu::Task item, int rank) const {
    item.head += rank * heads;
    item.steps >>= heads;
    item.first_row += rank * rows;
    if (item.is_part()) item.first_partial_row += rank * rows;
    return item;
  }
};

// How far a consumer's share of a task lies from the first's.
template <class Tiles>
struct ConsumerShare {
  int rows;
  int heads;

  JAX_ATTN_INLINE explicit ConsumerShare(int consumer)
      : rows(Tiles::kBlockHeads > 1 ? 0 : consumer * kWarpgroupRows),
        heads(Tiles::kBlockHeads > 1 ? consumer : 0) {}
};

// Without features, a short sequence takes whichever of these is cheapest, and the first in a tie.
template <class... Tiles>
using Variants = TypeList<Variant<Tiles>...>;
template <class Tiles>
using CoversOf =
    Variants<Tiles, Narrow<Tiles>, Narrowest<Tiles>, TwoHeads<Tiles>, TwoHeads<Narrowest<Tiles>>>;
using ShortVariants64 = decltype(Variants<Forward64, Forward64Narrow<96>, Forward64Narrow<80>>{} +
                                 CoversOf<Forward64Short>{});
using ShortVariants128 =
    decltype(Variants<Forward80Short, Forward96, Forward96Short>{} + CoversOf<Forward128>{});
using ShortVariants256 = Variants<Forward256, TwoHeads<Forward256>>;

// Those, and what the other calls take.
using PlainForwardVariants =
    decltype(ShortVariants64{} + ShortVariants128{} + ShortVariants256{} + Variants<Forward192>{} +
             TypeList<Splitting<Variant<Forward64>>, Splitting<Variant<Forward64Short>>,
                      Splitting<Variant<Forward96>>, Splitting<Variant<Forward128>>,
                      Splitting<Variant<Forward192>>, Splitting<Variant<Forward256>>,
                      Paired<Variant<Forward128>>, Paired<Variant<Forward256>>>{});

// With features, a call takes the first that fits it.
using FeaturedForwardVariants =
    TypeList<Variant<ForwardWithBias<32>, OnlyBiased>, Variant<ForwardWithBias<64>, OnlyBiased>,
             Variant<ForwardWithBias<128>, Biased>, Variant<Forward64Short, Patterned>,
             Variant<Forward64Short, Dropping>, Variant<Forward64Short, General>,
             Variant<Forward128Lean, Patterned>, Variant<Forward128Lean, Capped>,
             Variant<Forward128Lean, Dropping>, Variant<Forward128Lean, General>,
             Variant<Forward256, Capped>, Variant<Forward256, General>>;

using PerCallForwardVariants =
    TypeList<Variant<Forward64Short, PerCall>, Variant<Forward128Lean, PerCall>,
             Variant<Forward256, PerCall>>;

struct ForwardParams {
  TensorMap query;
  TensorMap key;
  TensorMap value;
  TensorMap bias;  // if it is staged
  Problem problem;
  ForwardBuffers buffers;
  gpu::WorkSource work;
  PartialResults partials;
  Pairing pairing;
};

template <class Tiles>
using ForwardRoles = Roles<Tiles::kHeld / kWarpgroupRows, Tiles::kClusterBlocks>;

template <class Element, class Tiles>
struct ForwardStorage;

template <class Element, class Tiles>
struct Forward
    : PersistentKernel<ForwardParams, ForwardStorage<Element, Tiles>, ForwardRoles<Tiles>> {};

}  // namespace jax_attn::sm90
