// What the warps of a backward block share.
//
// In a pair, each block gives half of the right operand of every product. That is half of the
// queries for S and dP, but half of the channels for the gradients, so each streamed tile comes in
// both forms.
#pragma once

#include <cuda.h>

#include "core/buffers.h"
#include "cuda/passes/row_statistics.h"
#include "cuda/sm100/block.h"

namespace jax_attn::sm100 {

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
  CUtensorMap rows;
  CUtensorMap columns;
};

template <class Tiles>
struct BackwardParams {
  CUtensorMap key, value;
  StreamedMaps query, d_out;
  Problem problem;
  BackwardBuffers buffers;
  cuda::StatisticsArrays statistics;
  gpu::WorkList work;
  QuerySums<Tiles> sums;

  // Calls `visit(turn, head, step)` for each step of each of the plan's heads.
  template <class Visit>
  JAX_ATTN_DEVICE void for_each_step(const gpu::Plan& plan, Visit visit) const {
    uint32_t turn = 0;
#pragma unroll 1
    for (int head = plan.head; head < plan.head + work.heads_per_item; ++head) {
      gpu::TileStream stream = work.stream<true>(plan, Tiles::shape(), head);
#pragma unroll 1
      for (int left = work.steps<true>(plan, head, stream); left > 0; --left)
        visit(turn++, head, stream.take_last());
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
struct BackwardStorage {
  template <int kRows, int kColumns>
  using Tile = SharedTile<typename Tiles::Element, kRows, kColumns>;
  using Panel = Tile<kTile, Tiles::kPanel>;
  static constexpr int kBlocks = Tiles::kBlocks, kStatisticsStages = 2;

  enum Input { kQuery, kOutputGradient, kInputs };

  Tile<kTile, Tiles::kHead> key, value;
  Panel key_columns[kBlocks];
  Tile<kTile / kBlocks, Tiles::kHead> rows[kInputs];
  Panel columns[kInputs];

  // dS, for dQ. A block alone has its two halves of the queries. One of a pair has its own half for
  // the keys of both, and sends the other half over.
  Panel d_scores[2 + (kBlocks - 1)];
  static constexpr int kOutbox = 2;

  // Where this block's own keys leave the dS of one half of the queries.
  JAX_ATTN_DEVICE const Panel& d_scores_of(int half) const {
    return d_scores[kBlocks == 1 || half == block_rank<kBlocks>() ? half : int{kOutbox}];
  }

  struct Statistics {
    alignas(16) float normaliser[kTile];
    float delta[kTile];
  } statistics[kStatisticsStages];

  Pipeline<kStatisticsStages> statistics_pipeline;
  Signal d_scores_stored, d_scores_summed, d_scores_received;

  // The tensor cores arrive at these in both blocks. One stage is enough for a streamed tile, as it
  // serves one product in five and has the others' time to be replaced.
  Pipeline<1> row_pipelines[kInputs], column_pipelines[kInputs];
  Signal scores_ready, d_weights_ready, d_query_ready, all_ready;

  // Only the first block's are used, as are its pipelines' full barriers.
  Signal held_loaded, weights_ready, d_scores_ready, d_scores_exchanged, d_query_drained;

  gpu::Plan plan;
  uint32_t tensor_memory;

  JAX_ATTN_DEVICE void initialise() {
    constexpr int kWarps = BackwardRoles::kSoftmaxWarps;
    statistics_pipeline.initialise(kWarps);
    d_scores_stored.initialise(kWarps), d_scores_summed.initialise(kGroupWarps);
    for (int i = 0; i < kInputs; ++i)
      row_pipelines[i].initialise(1), column_pipelines[i].initialise(1);
    d_scores_received.initialise(1), held_loaded.initialise(1);
    scores_ready.initialise(1), d_weights_ready.initialise(1);
    d_query_ready.initialise(1), all_ready.initialise(1);
    weights_ready.initialise(kBlocks * kWarps), d_scores_ready.initialise(kBlocks * kWarps);
    d_scores_exchanged.initialise(kBlocks);
    d_query_drained.initialise(kBlocks * kGroupWarps);
  }
};

}  // namespace jax_attn::sm100
