// What the producer and the consumers of a forward block share.
#pragma once

#include <cuda.h>

#include "core/buffers.h"
#include "core/partial_results.h"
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
  ForwardBuffers buffers;
  WorkSource work;
  PartialResults partials;
};

template <class Tiles>
using ForwardRoles = Roles<Tiles::kHeld / kWarpgroupRows>;

template <class Element, class Tiles>
struct ForwardStorage {
  SharedTile<Element, Tiles::kHeld, Tiles::kHeadSize> query[Tiles::kHeldStages];
  SharedTile<Element, Tiles::kStreamed, Tiles::kHeadSize> key[Tiles::kStages];
  SharedTile<Element, Tiles::kStreamed, Tiles::kValueSize> value[Tiles::kStages];
  gpu::Step steps[Tiles::kStages];  // where each tile of keys lies

  // Keys and values have separate pipelines, as a key tile is free a whole step before its values.
  Pipeline<Tiles::kHeldStages> query_pipeline;
  Pipeline<Tiles::kStages> key_pipeline;
  Pipeline<Tiles::kStages> value_pipeline;
  WorkQueue queue;

  JAX_ATTN_DEVICE void initialise() {
    constexpr int kWarps = ForwardRoles<Tiles>::kConsumerWarps;
    query_pipeline.initialise(kWarps);
    key_pipeline.initialise(kWarps);
    value_pipeline.initialise(kWarps);
    queue.initialise(kWarps);
  }
};

}  // namespace jax_attn::sm90
