// The small kernels that every family runs before or after its own. Most have their bodies in gpu/.
#pragma once

#include <cstdint>

#include "core/buffers.h"
#include "core/feature_sets.h"
#include "core/key_split.h"
#include "cuda/device/kernel.h"
#include "cuda/device/warp/sizes.h"
#include "gpu/key_centres.h"
#include "gpu/merge.h"
#include "gpu/tail_rows.h"
#include "gpu/tile_lists.h"
#include "gpu/work_tables.h"

namespace jax_attn::passes {

// The tables of a work list.
template <class Storage, int kWarps, int kMinBlocks = 0>
using TableKernel = Kernel<gpu::TableParams, Storage, kWarps * warp::kThreads, kMinBlocks>;

struct SummariseSegments : TableKernel<void, gpu::kSummaryWarps> {};
struct SummariseWords : TableKernel<void, 1> {};
struct MapSegments : TableKernel<void, 1> {};
struct MapMask : TableKernel<gpu::MapStorage, gpu::kMaskWarps, 2> {};
struct OrderTiles : TableKernel<gpu::OrderStorage, gpu::kOrderWindow / warp::kThreads> {};

struct ListTiles
    : Kernel<gpu::ListParams, gpu::ListStorage, gpu::kMaxListWarps * warp::kThreads, 1> {};

template <class Element, class Rows>
struct Merge : Kernel<gpu::MergeParams<Rows>, gpu::MergeStorage, gpu::MergeShape::kThreads, 1> {
  static constexpr bool kStartsEarly = true;
};

// Its Features matter only for a user's functions.
template <class Element, class Features = General>
struct FindCentres : Kernel<gpu::CentreParams, gpu::CentreStorage, gpu::kCentreThreads, 16> {};

// Every query's RowStatistics, as two arrays of the log-sum-exp's shape. Either may be null.
struct StatisticsArrays {
  float* normaliser = nullptr;
  float* delta = nullptr;

  JAX_ATTN_INLINE void store(int64_t row, RowStatistics statistics) const {
    if (normaliser) normaliser[row] = statistics.normaliser;
    if (delta) delta[row] = statistics.delta;
  }
};

struct StatisticsParams {
  Problem problem;
  BackwardBuffers buffers;
  StatisticsArrays arrays;
  int slots;
};

inline constexpr int kStatisticsRows = 64;

template <class Element>
struct GatherStatistics : Kernel<StatisticsParams, void, kStatisticsRows * warp::kQuadLanes> {
  static constexpr bool kStartsEarly = true;  // see passes/beside_centres.h
};

// dK and dV in float32, where several blocks add to the same keys. Otherwise both are null.
struct KeySums {
  float* keys = nullptr;
  float* values = nullptr;

  // If `tail.size()` is not zero they have only its rows. Otherwise they have the gradients'
  // shapes.
  gpu::TailRows tail = {};

  JAX_ATTN_INLINE explicit operator bool() const { return keys != nullptr; }

  JAX_ATTN_INLINE Layout layout(Layout of_gradient) const {
    return tail.size() > 0 ? Layout{1, tail.size(), 1, of_gradient.head_size} : of_gradient;
  }
};

struct RoundingParams {
  Problem problem;
  KeySums sums;
  void* d_key;
  void* d_value;
};

template <class Element>
struct RoundKeySums : Kernel<RoundingParams, void, 256> {};

}  // namespace jax_attn::passes
