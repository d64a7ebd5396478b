// What the warps of a backward block share.
//
// In a pair, each block gives half of the right operand of every product. That is half of the
// queries for S and dP, but half of the channels for the gradients, so each streamed tile comes in
// both forms.
#pragma once

#include "core/buffers.h"
#include "cuda/device/sm100/backward/config.h"
#include "cuda/device/sm100/block.h"

namespace jax_attn::sm100 {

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

  gpu::Task task;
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
