// The Blackwell forward kernel, in 16 bits and in FP8: its tiles and its parameters.
#pragma once

#include <type_traits>

#include "core/buffers.h"
#include "core/partial_results.h"
#include "cuda/device/fp8/tiles.h"
#include "cuda/device/sm100/config.h"
#include "gpu/work_list.h"

namespace jax_attn::sm100 {

// `Operand` is what the tensor cores multiply: `Element`, or Float8.
template <class ElementT, class OperandT, int kHeadT>
struct ForwardTiles {
  using Element = ElementT;
  using Operand = OperandT;
  static constexpr int kHead = kHeadT, kQueryTiles = 2;
  static constexpr bool kInFloat8 = std::is_same_v<Operand, Float8>;

  // Keys and values pass through one ring, in turn.
  static constexpr int kStages = kHead * sizeof(Operand) == 256 ? 4 : 8;

  // In base-2 logits: how far a maximum may outgrow the reference, and the reference's own weight.
  // E4M3 has no range to spare, so there the weights end at its largest power of two.
  static constexpr float kSlack = kInFloat8 ? 0.0f : 8.0f, kPeak = kInFloat8 ? 8.0f : 0.0f;

  // Of every 16 pairs of exponentials on sm_100a. The sooner the products are done, the more.
  static constexpr int kPolynomialPairs = kHead * sizeof(Operand) == 256 ? 3 : 5;

  using Rows = std::conditional_t<kInFloat8, Chunks<kTile>, TileRows<kTile>>;
  using Values = std::conditional_t<kInFloat8, Chunks<kHead>, TileColumns<kTile, kHead>>;
  using Scores = Product<Operand, 1, kTile, kTile, kHead, Rows, Rows>;
  using Output = Product<Operand, 1, kTile, kHead, kTile, InTensorMemory<>, Values>;

  // The weights take the place of the first of their scores.
  JAX_ATTN_INLINE static constexpr int scores_column(int tile) { return tile * kTile; }
  JAX_ATTN_INLINE static constexpr int output_column(int tile) {
    return kQueryTiles * kTile + tile * kHead;
  }

  JAX_ATTN_INLINE static constexpr gpu::TileShape shape() {
    return {Side::kQueries, kQueryTiles * kTile, kTile};
  }
};

template <int kHead>
struct ForwardParams {
  TensorMap query, key, value;  // in 16 bits
  fp8::Quantised<kHead> quantised;
  Problem problem;
  ForwardBuffers buffers;
  gpu::WorkList work;
  int* claimed;  // zero at launch; without it, the blocks take the items in turn
  PartialResults partials;

  JAX_ATTN_DEVICE const fp8::Tile<kHead>& quantised_tile(const gpu::Task& task,
                                                         int first_key) const {
    const int64_t first = quantised.first_tile(problem, task.sequence, task.place.sequence,
                                               problem.key_head(task.head));
    return quantised.tiles[first + quantised.tile_from(first_key)];
  }

  JAX_ATTN_DEVICE const fp8::Channels<kHead>& channels_of(const gpu::Task& task) const {
    return quantised.channels_of(problem, task.sequence, task.place.sequence,
                                 problem.key_head(task.head));
  }
};

// A group of softmax warps for each tile of queries, the correction group, and then single warps.
struct ForwardRoles {
  static constexpr int kCorrectionGroup = 2, kMatrixWarp = 12, kLoadingWarp = 13;
  static constexpr int kThreads = 16 * warp::kThreads;
  static constexpr int kSoftmaxRegisters = 200, kCorrectionRegisters = 64, kOtherRegisters = 48;
};

template <class Tiles>
struct ForwardStorage;

template <class Tiles>
struct Forward
    : Kernel<ForwardParams<Tiles::kHead>, ForwardStorage<Tiles>, ForwardRoles::kThreads, 1> {};

}  // namespace jax_attn::sm100
