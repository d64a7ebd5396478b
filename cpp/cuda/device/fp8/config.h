// What every FP8 main loop is given, and the four kernels that quantise keys and values for it.
#pragma once

#include "core/buffers.h"
#include "core/feature_sets.h"
#include "core/partial_results.h"
#include "cuda/device/fp8/tiles.h"
#include "cuda/device/kernel.h"
#include "gpu/work_list.h"

namespace jax_attn::fp8 {

using HeadSizes = TypeList<HeadSize<64>, HeadSize<128>>;

template <int kHeadSize>
struct Call {
  Problem problem;
  ForwardBuffers buffers;
  Quantised<kHeadSize> quantised;
  PartialResults partials;

  JAX_ATTN_DEVICE const Tile<kHeadSize>* tiles_of(const gpu::Task& task) const {
    return quantised.tiles + quantised.first_tile(problem, task.sequence, task.place.sequence,
                                                  problem.key_head(task.head));
  }

  JAX_ATTN_DEVICE const Channels<kHeadSize>& channels_of(const gpu::Task& task) const {
    return quantised.channels_of(problem, task.sequence, task.place.sequence,
                                 problem.key_head(task.head));
  }
};

// Of one channel, over some of a sequence's keys. A mean holds only their share of the whole.
struct alignas(16) Summary {
  float key_mean = 0.0f;
  float value_mean = 0.0f;
  float lowest_value = kInfinity;
  float highest_value = -kInfinity;
};

template <int kHeadSize>
struct QuantiserParams {
  Problem problem;
  ForwardBuffers buffers;
  Quantised<kHeadSize> quantised;
  Summary* summaries;  // (tiles, channels)
};

// A thread takes a patch of a tile: a chunk's worth of keys, by a word's worth of channels.
inline constexpr int kPatchChannels = 4, kPatchRows = kTileKeys / kChunkTerms;

template <int kHeadSize>
inline constexpr int kQuantiserThreads = kPatchRows * kHeadSize / kPatchChannels;

// A block takes a slice of the channels of one head of one sequence. Its groups share out the
// tiles.
struct Reduction {
  static constexpr int kChannels = 16, kGroups = 16, kThreads = kChannels * kGroups;

  Summary parts[kGroups][kChannels];
};

template <int kHeadSize>
struct QuantiserStorage;

// In the order in which they run.
template <class Element, int kHeadSize>
struct Summarise : Kernel<QuantiserParams<kHeadSize>, QuantiserStorage<kHeadSize>,
                          kQuantiserThreads<kHeadSize>> {};

template <int kHeadSize>
struct FindChannels : Kernel<QuantiserParams<kHeadSize>, Reduction, Reduction::kThreads> {};

// With 80 registers a thread, enough blocks fit to keep memory busy while some of them compute.
// Float16 would spill.
template <class Element>
inline constexpr int kResidentQuantiserThreads = std::is_same_v<Element, Float16> ? 512 : 768;

template <class Element, int kHeadSize>
struct Quantise
    : Kernel<QuantiserParams<kHeadSize>, QuantiserStorage<kHeadSize>, kQuantiserThreads<kHeadSize>,
             kResidentQuantiserThreads<Element> / kQuantiserThreads<kHeadSize>> {};

// Left to itself, the compiler gives the widest so few registers that it spills.
template <int kHeadSize>
struct CorrectMeans
    : Kernel<QuantiserParams<kHeadSize>, Reduction, Reduction::kThreads, (kHeadSize > 128)> {};

}  // namespace jax_attn::fp8
