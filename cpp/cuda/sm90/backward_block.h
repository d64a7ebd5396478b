// What the producer and the consumers of a backward block share.
#pragma once

#include <cuda.h>

#include "cuda/sm90/backward_shape.h"
#include "cuda/sm90/pipeline.h"
#include "cuda/sm90/shared_tile.h"
#include "cuda/sm90/work_queue.h"

namespace jax_attn::sm90 {

template <class Tiles>
struct BackwardParams {
  CUtensorMap query;
  CUtensorMap key;
  CUtensorMap value;
  CUtensorMap d_out;
  Problem problem;
  WorkSource work;
  int heads_per_item;  // query heads of one key head, whose dK and dV add up in registers
  BackwardScratch<Tiles> scratch;
  void* d_key;
  void* d_value;
};

// One tile of keys, and the query tiles that see it, for each of `heads_per_item` heads.
struct BackwardPlan {
  int batch;
  int first_head;
  int key_head;
  int first_key;
  Interval query_tiles;
  Visibility visibility;  // transposed: its rows are keys
  float scale;
};

struct Absent {};

template <bool kPresent, class T>
using Optional = std::conditional_t<kPresent, T, Absent>;

template <class Element, class Tiles>
struct BackwardStorage {
  using Shape = BackwardShape<Tiles>;
  using KeyTile = SharedTile<Element, Tiles::kKeyTile, Tiles::kHeadSize>;
  using QueryTile = SharedTile<Element, Tiles::kQueryTile, Tiles::kHeadSize>;
  using ScoreTile = SharedTile<Element, Tiles::kQueryTile, Tiles::kKeyTile>;

  // With two buffers, one barrier a step is enough: a warp that has passed it knows that the others
  // have finished the products of the step before, which read the buffer that it writes next.
  static constexpr int kExchangeBuffers = 2;

  KeyTile key[Tiles::kKeyStages];
  KeyTile value[Tiles::kKeyStages];
  QueryTile query[Tiles::kStages];
  QueryTile d_out[Tiles::kStages];
  ScoreTile d_scores[kExchangeBuffers];
  Optional<Shape::kSharedKeys, ScoreTile[kExchangeBuffers]> weights;
  Optional<Tiles::kStageQueryGradient, QueryGradientTile<Tiles>> query_gradient;
  RowStatistics<Tiles::kQueryTile> statistics[Tiles::kStages];

  Pipeline<Tiles::kKeyStages> key_pipeline;
  Pipeline<Tiles::kStages> query_pipeline;
  ptx::Mbarrier exchanged[kExchangeBuffers];
  WorkQueue<BackwardPlan> queue;

  JAX_ATTN_DEVICE void initialise() {
    constexpr int kWarps = BackwardRoles::kConsumerWarps;
    key_pipeline.initialise(kWarps);
    query_pipeline.initialise(kWarps);
    for (ptx::Mbarrier& barrier : exchanged) ptx::mbarrier_init(barrier, kWarps);
    queue.initialise(kWarps);
  }
};

}  // namespace jax_attn::sm90
