// What the producer and the consumers of a forward block share.
#pragma once

#include <cuda.h>

#include "core/problem.h"
#include "core/softmax.h"
#include "core/tiling.h"
#include "cuda/sm90/config.h"
#include "cuda/sm90/pipeline.h"
#include "cuda/sm90/shared_tile.h"
#include "cuda/sm90/work_queue.h"

namespace jax_attn::sm90 {

struct ForwardParams {
  CUtensorMap query;
  CUtensorMap key;
  CUtensorMap value;
  Problem problem;
  WorkSource work;
  void* out;
  float* lse;
};

// One tile of queries of one head, and the keys that it visits.
struct ForwardPlan {
  int batch;
  int head;
  int first_query;
  TileWalk keys;
  Visibility visibility;
  LogitScale scale;
};

template <class Tiles>
using ForwardRoles = Roles<Tiles::kQueryTile / kWarpgroupRows>;

template <class Element, class Tiles>
struct ForwardStorage {
  SharedTile<Element, Tiles::kQueryTile, Tiles::kHeadSize> query[Tiles::kQueryStages];
  SharedTile<Element, Tiles::kKeyTile, Tiles::kHeadSize> key[Tiles::kStages];
  SharedTile<Element, Tiles::kKeyTile, Tiles::kHeadSize> value[Tiles::kStages];

  // Keys and values have separate pipelines, as a key tile is free a whole step before its values.
  Pipeline<Tiles::kQueryStages> query_pipeline;
  Pipeline<Tiles::kStages> key_pipeline;
  Pipeline<Tiles::kStages> value_pipeline;
  WorkQueue<ForwardPlan> queue;

  JAX_ATTN_DEVICE void initialise() {
    constexpr int kWarps = ForwardRoles<Tiles>::kConsumerWarps;
    query_pipeline.initialise(kWarps);
    key_pipeline.initialise(kWarps);
    value_pipeline.initialise(kWarps);
    queue.initialise(kWarps);
  }
};

}  // namespace jax_attn::sm90
