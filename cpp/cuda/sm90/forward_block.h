// What the producer and the consumers of a forward block share.
#pragma once

#include <cuda.h>

#include "core/buffers.h"
#include "core/partial_results.h"
#include "cuda/sm90/config.h"
#include "cuda/sm90/pairing.h"
#include "cuda/sm90/pipeline.h"
#include "cuda/sm90/shared_tile.h"
#include "cuda/sm90/work_queue.h"

namespace jax_attn::sm90 {

struct ForwardParams {
  CUtensorMap query;
  CUtensorMap key;
  CUtensorMap value;
  CUtensorMap bias;  // if it is staged
  Problem problem;
  ForwardBuffers buffers;
  WorkSource work;
  PartialResults partials;
  Pairing pairing;
};

template <class Tiles>
using ForwardRoles = Roles<Tiles::kHeld / kWarpgroupRows, Tiles::kClusterBlocks>;

template <class Element, class Tiles>
struct ForwardStorage {
  static constexpr int kConsumers = ForwardRoles<Tiles>::kConsumers;
  using QueryTile = SharedTile<Element, kWarpgroupRows, Tiles::kHeadSize>;
  using KeyTile = SharedTile<Element, Tiles::kStreamed, Tiles::kHeadSize>;
  using ValueTile = SharedTile<Element, Tiles::kStreamed, Tiles::kValueSize>;
  using BiasTile = SharedTile<Element, Tiles::kHeld, Tiles::kStreamed>;

  QueryTile query[kConsumers][Tiles::kHeldStages];
  KeyTile key[Tiles::kStages];
  ValueTile value[Tiles::kStages];
  OnlyIf<Tiles::kStagesBias, BiasTile[Tiles::kStages]> bias;  // comes with the keys
  gpu::Step steps[Tiles::kStages];                            // where each tile of keys lies

  // A consumer is done with its queries a turn before the next one, and a tile of keys is free a
  // whole step before its values.
  Pipeline<Tiles::kHeldStages> query_pipelines[kConsumers];
  Pipeline<Tiles::kStages> key_pipeline;
  Pipeline<Tiles::kStages> value_pipeline;
  WorkQueue queue;
  OnlyIf<kIsPaired<Tiles>, PairQueue> pair_queue;

  JAX_ATTN_DEVICE void initialise() {
    constexpr int kWarps = ForwardRoles<Tiles>::kConsumerWarps;
    for (auto& pipeline : query_pipelines) pipeline.initialise(kWarpgroupWarps);
    key_pipeline.initialise(kWarps * Tiles::kClusterBlocks);
    value_pipeline.initialise(kWarps * Tiles::kClusterBlocks);
    queue.initialise(kWarps);
    if constexpr (kIsPaired<Tiles>) pair_queue.initialise();
  }
};

}  // namespace jax_attn::sm90
