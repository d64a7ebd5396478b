// The kernels of the Hopper backward pass, and the scratch data that they pass on.
#pragma once

#include <cstdint>

#include "core/buffers.h"
#include "core/slots.h"
#include "cuda/device/passes/config.h"
#include "cuda/device/sm90/backward/config.h"
#include "cuda/device/vectors.h"

namespace jax_attn::sm90 {

// dQ of two neighbouring queries in four channels, in fp32. A vector is what a thread holds: both
// queries of one channel, and then of the channel eight further on. The pairs of a head follow one
// another in a plane for those channels. So a quarter of a warp adds to 128 bytes in a row wherever
// its sequence begins, and the epilogue kernel puts the elements in their places.
struct alignas(32) QueryGradientSector {
  static constexpr int kChannels = 4, kVectors = 2;
  static constexpr int kLinePairs = 4;  // so many of these fill a cache line

  float4 vectors[kVectors];
};

// The RowStatistics of four queries, aligned for a bulk copy. Each may have a word: that of dropout
// or, without dropout, its `far_reference`.
template <bool kWithWords>
struct alignas(16) StatisticsGroup {
  static constexpr int kQueries = 4, kArrays = kWithWords ? 3 : 2;
  static constexpr int kNormaliser = 0, kDelta = 1, kWord = 2;

  float values[kArrays][kQueries];

  JAX_ATTN_DEVICE void set(int query, RowStatistics statistics, uint32_t word = 0) {
    values[kNormaliser][query] = statistics.normaliser;
    values[kDelta][query] = statistics.delta;
    if constexpr (kWithWords) values[kWord][query] = __builtin_bit_cast(float, word);
  }
};

template <int kQueries, int kHeadSize, bool kWithWords>
struct BackwardScratch {
  static constexpr int kTile = kQueries, kChannels = kHeadSize;
  static constexpr bool kHasWords = kWithWords;
  using Statistics = StatisticsGroup<kWithWords>;
  using StatisticsGroups = RowGroups<Statistics::kQueries>;
  using Pairs = RowGroups<2, kHeadSize / QueryGradientSector::kChannels>;

  Statistics* statistics;
  QueryGradientSector* query_gradient;  // null in a reproducible call, and with whole heads
  float4* block_sums;                   // which have these instead; see whole_heads.h
  StatisticsGroups statistics_groups;
  Pairs pairs;
  int slack;  // spare pairs for each sequence: fewer than a cache line has, or none
  passes::KeySums key_sums;

  // Of a head's queries in one sequence. Its tiles then begin on cache lines, if there is slack.
  JAX_ATTN_DEVICE int first_pair(const Problem& problem, const Sequence& sequence, int index,
                                 int head) const {
    const int first = pairs.first_of_queries(problem, sequence, index, head) + index * slack;
    return first + (-(first + pairs.from(sequence.live(Side::kQueries))) & slack);
  }

  // Where channel `first + quad` begins, for a multiple of 16 and a quad below 8.
  JAX_ATTN_DEVICE int plane_of(uint32_t first, uint32_t quad) const {
    using Sector = QueryGradientSector;
    return (first / Sector::kChannels + quad / Sector::kVectors) * pairs.per_plane;
  }

  JAX_ATTN_DEVICE float4* vector(int sector, uint32_t quad) const {
    return &query_gradient[sector].vectors[quad % QueryGradientSector::kVectors];
  }
};

// A kernel that is compiled for its call has the passes of the General one, and so its scratch.
template <class Tiles>
using ScratchFor =
    BackwardScratch<Tiles::kStreamed, Tiles::kHeadSize,
                    Tiles::Features::may_have(kDropout) || Tiles::Features::kIsPerCall>;

template <class Tiles>
struct BackwardParams {
  SideMaps held;
  SideMaps streamed;
  Problem problem;
  BackwardBuffers buffers;
  gpu::WorkSource work;
  ScratchFor<Tiles> scratch;            // where keys are held
  passes::StatisticsArrays statistics;  // where queries are
};

template <class Element, class Tiles>
struct BackwardStorage;

template <class Element, class Tiles>
struct Backward
    : PersistentKernel<BackwardParams<Tiles>, BackwardStorage<Element, Tiles>, BackwardRoles> {};

// The memory-bound kernels before and after it.
inline constexpr int kPassThreads = 256;

template <class Scratch>
struct PassParams {
  Problem problem;
  BackwardBuffers buffers;
  Scratch scratch;
  passes::StatisticsArrays statistics;
  int* claimed;
  int slots;  // of queries, in one head
};

template <class Element, class Scratch, int kValueSize>
struct BackwardPrologue : Kernel<PassParams<Scratch>, void, kPassThreads> {
  static constexpr bool kStartsEarly = true;  // see passes/beside_centres.h
};

template <class Element, class Tiles>
using PrologueFor = BackwardPrologue<Element, ScratchFor<Tiles>, Tiles::kValueSize>;

template <class Element>
struct Correction;

template <class Element, class Scratch>
struct FinishQueryGradient
    : Kernel<PassParams<Scratch>, Correction<Element>[Scratch::kTile], kPassThreads> {};

}  // namespace jax_attn::sm90
