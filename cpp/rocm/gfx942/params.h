// What the host passes to the kernels.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/buffers.h"
#include "core/key_split.h"
#include "core/slots.h"
#include "gpu/merge.h"
#include "gpu/work_list.h"
#include "rocm/gfx942/config.h"

namespace jax_attn::gfx942 {

// Blocks are dealt out to the dies in turn, and each die has an L2 cache of its own. This gives
// each a run of neighbouring items, which read the same keys.
struct DieOrder {
  uint32_t dies;
  uint32_t run;
  uint32_t reordered;  // blocks, a multiple of dies * run

  JAX_ATTN_INLINE int item_of(uint32_t block) const {
    const uint32_t turn = block % (dies * run);
    return block < reordered ? block - turn + turn % dies * run + turn / dies : block;
  }
};

// The values in the order of the matrix instruction's operands, in groups of a lane's four keys.
struct ValueGroups {
  using Numbering = RowGroups<4>;

  void* data;
  Numbering numbering;

  // Entries of the batch that share their keys share these too, unless their groups may differ.
  bool is_shared;

  JAX_ATTN_INLINE static TileSlots slots_of(const Problem& problem) {
    return {problem, Side::kKeys, ForwardTiles::kStreamed};
  }

  template <class Group>
  JAX_ATTN_INLINE Group* first_of(const Problem& problem, const Sequence& sequence, TilePlace place,
                                  int key_head) const {
    const int entry = is_shared ? sequence.key_entry : sequence.batch;
    return static_cast<Group*>(data) + numbering.first_of(entry * problem.key_heads + key_head,
                                                          sequence.keys.begin, place.sequence);
  }
};

struct RepackParams {
  Problem problem;
  const void* value;
  ValueGroups groups;
};

struct ForwardParams {
  Problem problem;
  ForwardBuffers buffers;
  gpu::WorkList work;
  DieOrder order;
  ValueGroups values;
  PartialResults partials;
};

struct BackwardParams {
  Problem problem;
  BackwardBuffers buffers;
  gpu::WorkList work;
  DieOrder order;
  RowStatistics* statistics;  // in the shape of the log-sum-exp
};

struct DecodingParams {
  Problem problem;
  ForwardBuffers buffers;
  SplitJobs split;
  PartialResults partials;
  int workers;
  int run_size;  // of jobs
  Rounding rounding;
};

template <class Rows>
struct MergeParams {
  gpu::MergeParams<Rows> merge;
  Rounding rounding;
};

}  // namespace jax_attn::gfx942
