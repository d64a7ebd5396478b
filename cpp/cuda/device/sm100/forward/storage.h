// What the warps of a forward block share.
#pragma once

#include "core/buffers.h"
#include "core/partial_results.h"
#include "cuda/device/sm100/block.h"
#include "cuda/device/sm100/forward/config.h"
#include "cuda/device/tma/work_queue.h"

namespace jax_attn::sm100 {

// From a row's softmax to the thread that has its output: in each step but the first, and at the
// end.
struct alignas(8) RowFactors {
  float factor;
  float share_of_mean;  // of the values, which FP8 took out of them
};

// An iteration is one step of the main loop, counted through all of a block's items.
template <class Tiles>
struct QueryTile {
  static constexpr int kFactorStages = 2;

  Pipeline<1> queries;
  Signal scores_ready;
  Signal weights_ready;  // and the output is ready to be added to
  Signal output_ready;   // once an item
  Pipeline<kFactorStages> factor_pipeline;
  RowFactors factors[kFactorStages][kTile];

  JAX_ATTN_DEVICE void initialise() {
    queries.initialise(1, /*producers=*/Tiles::kInFloat8 ? kGroupWarps : 1);
    scores_ready.initialise(1);
    weights_ready.initialise(2 * kGroupWarps);
    output_ready.initialise(1);
    factor_pipeline.initialise(kGroupWarps, /*producers=*/kGroupWarps);
  }
};

template <class Tiles>
struct ForwardStorage {
  // In FP8 the values are transposed, and take as many bytes.
  using Tile = std::conditional_t<Tiles::kInFloat8, fp8::Matrix<kTile, Tiles::kHead>,
                                  SharedTile<typename Tiles::Element, kTile, Tiles::kHead>>;

  Tile queries[Tiles::kQueryTiles];
  Tile streamed[Tiles::kStages];  // item 2 * iteration has keys, and the next their values
  Pipeline<Tiles::kStages> pipeline;
  QueryTile<Tiles> tiles[Tiles::kQueryTiles];
  tma::WorkQueue queue;
  uint32_t tensor_memory;

  JAX_ATTN_DEVICE void initialise() {
    pipeline.initialise(1);
    for (auto& tile : tiles) tile.initialise();
    queue.initialise(ForwardRoles::kMatrixWarp + 1);
  }
};

}  // namespace jax_attn::sm100
