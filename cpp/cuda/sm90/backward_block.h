// What the producer and the consumers of a backward block share.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <type_traits>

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

// The barriers around the tiles of P and dS that the warpgroups write for one another.
//
// Two buffers need no second barrier. A warp announces a step only when its products on the step
// before have finished, so whoever has awaited a step may write the next one's buffer.
class Exchange {
 public:
  static constexpr int kBuffers = 2;

  JAX_ATTN_DEVICE static int buffer(uint32_t step) { return step % kBuffers; }

  JAX_ATTN_DEVICE void initialise(int warps) {
    for (ptx::Mbarrier& barrier : written_) ptx::mbarrier_init(barrier, warps);
  }

  JAX_ATTN_DEVICE void announce(uint32_t step) { arrive_as_warp(written_[buffer(step)]); }

  JAX_ATTN_DEVICE void await(uint32_t step) {
    ptx::mbarrier_wait(written_[buffer(step)], step / kBuffers % 2);
  }

 private:
  ptx::Mbarrier written_[kBuffers];
};

struct Absent {};

template <class Element, class Tiles>
struct BackwardStorage {
  using Shape = BackwardShape<Tiles>;
  using KeyTile = SharedTile<Element, Tiles::kKeyTile, Tiles::kHeadSize>;
  using QueryTile = SharedTile<Element, Tiles::kQueryTile, Tiles::kHeadSize>;
  using ScoreTile = SharedTile<Element, Tiles::kQueryTile, Tiles::kKeyTile>;

  KeyTile key[Tiles::kKeyStages];
  KeyTile value[Tiles::kKeyStages];
  QueryTile query[Tiles::kStages];
  QueryTile d_out[Tiles::kStages];
  ScoreTile d_scores[Exchange::kBuffers];
  std::conditional_t<Shape::kSharedKeys, ScoreTile[Exchange::kBuffers], Absent> weights;
  RowStatistics<Tiles::kQueryTile> statistics[Tiles::kStages];

  Pipeline<Tiles::kKeyStages> key_pipeline;
  Pipeline<Tiles::kStages> query_pipeline;
  Exchange exchange;
  WorkQueue<BackwardPlan> queue;

  JAX_ATTN_DEVICE void initialise() {
    constexpr int kWarps = BackwardRoles::kConsumerWarps;
    key_pipeline.initialise(kWarps);
    query_pipeline.initialise(kWarps);
    exchange.initialise(kWarps);
    queue.initialise(kWarps);
  }
};

}  // namespace jax_attn::sm90
