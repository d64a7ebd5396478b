// The kernels of the Blackwell backward pass: their tiles and their parameters.
#pragma once

#include "core/buffers.h"
#include "cuda/device/passes/config.h"
#include "cuda/device/sm100/config.h"
#include "gpu/work_list.h"

namespace jax_attn::sm100 {

// Scores have keys for rows. At head size 128 two blocks work as a pair, each with its own keys.
template <class ElementT, int kHeadT>
struct BackwardTiles {
  using Element = ElementT;
  static constexpr int kPanel = 64;  // channels or queries
  static constexpr int kHead = kHeadT, kBlocks = kHead / kPanel, kKeys = kBlocks * kTile;

  // Two groups of warps each have half of the queries. They leave P and dS at the two ends of the
  // scores and of dP, where each overwrites only what it has read. dQ goes between the halves of P.
  static constexpr int kScoresColumn = 0, kWeightGradientColumn = kTile;
  static constexpr int kValueGradientColumn = 2 * kTile, kKeyGradientColumn = 3 * kTile;
  static constexpr int kHalfOperandColumns = kPanel / 2, kQueryGradientColumn = kHalfOperandColumns;
  JAX_ATTN_INLINE static constexpr int operand_column(int half) {
    return half * (kHalfOperandColumns + kPanel);
  }

  using Scores =
      Product<Element, kBlocks, kKeys, kTile, kHead, TileRows<kTile>, TileRows<kTile / kBlocks>>;
  using HeldGradient = Product<Element, kBlocks, kKeys, kHead, kTile, InTensorMemory<kPanel>,
                               TileColumns<kTile, kPanel>>;
  using QueryGradient = Product<Element, kBlocks, kTile, kHead, kKeys,
                                TileColumns<kKeys, kTile / kBlocks>, TileColumns<kKeys, kPanel>>;

  JAX_ATTN_INLINE static constexpr gpu::TileShape shape() { return {Side::kKeys, kKeys, kTile}; }
};

// dQ in float32. A thread holds a panel of one query, and neighbouring lanes have neighbouring
// queries, so each four channels of all queries lie together.
template <class Tiles>
struct QuerySums {
  static constexpr int kVectors = Tiles::kHead / 4;

  float4* vectors;  // (batch, query heads, kVectors, queries)

  JAX_ATTN_INLINE static TileSlots slots(const Problem& problem) {
    return {problem, Side::kQueries, kTile};
  }

  JAX_ATTN_INLINE static int64_t count(const Problem& problem) {
    return int64_t{problem.batch} * problem.query_heads * kVectors * problem.queries;
  }

  JAX_ATTN_INLINE float4* at(const Problem& problem, const Sequence& sequence, int head, int query,
                             int channel) const {
    const int64_t plane = int64_t{sequence.batch} * problem.query_heads + head;
    return vectors + (plane * kVectors + channel / 4) * problem.queries + sequence.queries.begin +
           query;
  }

  // A block of a pair has 64 queries, and the upper lanes have their second 64 channels.
  static constexpr int kQueries = kTile / Tiles::kBlocks;
  JAX_ATTN_INLINE static int query(int rank, int lane) { return rank * kQueries + lane % kQueries; }
  JAX_ATTN_INLINE static int first_channel(int lane) { return lane / kQueries * Tiles::kPanel; }
};

// Of one input, for boxes of a block's rows and of a whole tile.
struct StreamedMaps {
  TensorMap rows;
  TensorMap columns;
};

template <class Tiles>
struct BackwardParams {
  TensorMap key, value;
  StreamedMaps query, d_out;
  Problem problem;
  BackwardBuffers buffers;
  passes::StatisticsArrays statistics;
  gpu::WorkList work;
  QuerySums<Tiles> sums;

  // Calls `visit(iteration, head, step)` for each step of each of the task's heads.
  template <class Visit>
  JAX_ATTN_DEVICE void for_each_step(const gpu::Task& task, Visit visit) const {
    uint32_t iteration = 0;
#pragma unroll 1
    for (int head = task.head; head < task.head + work.heads_per_item; ++head) {
      gpu::TileStream stream = work.stream<true>(task, Tiles::shape(), head);
#pragma unroll 1
      for (int left = work.steps<true>(task, head, stream); left > 0; --left)
        visit(iteration++, head, stream.take_last());
    }
  }
};

// Two groups for the softmax's gradient, one that drains dQ and sums the rows of dS, and then
// single warps.
struct BackwardRoles {
  static constexpr int kDrainingGroup = 2, kSoftmaxWarps = kDrainingGroup * kGroupWarps;
  static constexpr int kMatrixWarp = 12, kLoadingWarp = 13, kStatisticsWarp = 14,
                       kExchangeWarp = 15;
  static constexpr int kThreads = 16 * warp::kThreads;
  static constexpr int kSoftmaxRegisters = 176, kDrainingRegisters = 96, kOtherRegisters = 64;
};

template <class Tiles>
struct BackwardStorage;

template <class Tiles>
struct Backward : Kernel<BackwardParams<Tiles>, BackwardStorage<Tiles>, BackwardRoles::kThreads, 1,
                         Tiles::kBlocks> {};

template <class Tiles>
struct FinishingParams {
  Problem problem;
  QuerySums<Tiles> sums;
  BackwardBuffers buffers;
  int slots;
};

template <class Tiles>
struct FinishQueryGradient : Kernel<FinishingParams<Tiles>, void, Tiles::kBlocks * kTensorLanes> {};

}  // namespace jax_attn::sm100
