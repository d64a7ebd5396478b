// The kernels that find each sequence's means and scales.
//
// Every sum runs in a fixed order and over one sequence's live keys, so that neither the run, nor
// the padding, nor another sequence changes a bit.
#pragma once

#include <cstdint>

#include "cuda/device/fp8/source_tile.h"

namespace jax_attn::fp8 {

template <class Element, int kHeadSize, class Rows>
JAX_ATTN_DEVICE void summarise_patch(const Rows& keys, const Rows& values, int sequence_keys,
                                     Summary (&own)[kPatchChannels]) {
  // Any vector may be taken from all keys, so a long sequence has the mean of one in each patch.
  constexpr int kLeastKeysToSample = 2048;
  const bool samples = sequence_keys >= kLeastKeysToSample;
  const float share = 1.0f / sequence_keys;
  const float key_share = samples ? 1.0f / (sequence_keys / kChunkTerms) : share;

  const ValuePatch<Element, kHeadSize> patch(values);
#pragma unroll 4
  for (int index = 0; index < (samples ? 1 : kChunkTerms); ++index) {
    const auto key = keys.template load<kPatchChannels>(patch.key(index), patch.first_channel);
#pragma unroll
    for (int i = 0; i < kPatchChannels; ++i) own[i].key_mean += key[i] * key_share;
  }
#pragma unroll
  for (int index = 0; index < kChunkTerms; ++index) {
    if (!values.has(patch.key(index))) continue;
#pragma unroll
    for (int i = 0; i < kPatchChannels; ++i) {
      const float value = patch.values[index][i];
      include(own[i], {-0.0f, value * share, value, value});
    }
  }
}

template <class Element, int kHeadSize>
JAX_ATTN_DEVICE void run_kernel(Summarise<Element, kHeadSize>,
                                const QuantiserParams<kHeadSize>& params) {
  const SourceTile<Element, kHeadSize> tile(params, ptx::block_index());
  if (!tile.is_live()) return;
  Summary own[kPatchChannels];
  tile.with_rows([&](const auto& keys, const auto& values) {
    summarise_patch<Element, kHeadSize>(keys, values, tile.sequence_keys(), own);
  });
  ptx::shared_storage<SummaryStorage<kHeadSize>>().combine(
      own, params.summaries + tile.index() * kHeadSize);
}

// Calls `finish(channels, channel, the summary of all tiles)` once for each channel of the slice.
template <int kHeadSize, class Finish>
JAX_ATTN_DEVICE void reduce_over_tiles(const QuantiserParams<kHeadSize>& params, Finish finish) {
  constexpr int kSlices = kHeadSize / Reduction::kChannels;
  const Problem& problem = params.problem;
  const int group = ptx::thread_index() / Reduction::kChannels,
            lane = ptx::thread_index() % Reduction::kChannels;
  const int channel = ptx::block_index() % kSlices * Reduction::kChannels + lane;
  const int head = ptx::block_index() / kSlices % problem.key_heads;
  const int number = ptx::block_index() / kSlices / problem.key_heads;
  const int index = number % problem.sequences_per_entry();
  const Sequence sequence = problem.sequence(number / problem.sequences_per_entry(), index);
  const int64_t first_tile = Quantised<kHeadSize>::first_tile(problem, sequence, index, head);
  const int tiles = Tiling{sequence.live(Side::kKeys), kTileKeys}.count();

  Summary own;
#pragma unroll 8
  for (int tile = group; tile < tiles; tile += Reduction::kGroups) {
    include(own, params.summaries[(first_tile + tile) * kHeadSize + channel]);
  }
  Reduction& shared = ptx::shared_storage<Reduction>();
  shared.parts[group][lane] = own;
  ptx::sync_block();
  if (group > 0) return;
  for (int other = 1; other < Reduction::kGroups; ++other) include(own, shared.parts[other][lane]);
  finish(params.quantised.channels_of(problem, sequence, index, head), channel, own);
}

template <int kHeadSize>
JAX_ATTN_DEVICE void run_kernel(FindChannels<kHeadSize>, const QuantiserParams<kHeadSize>& params) {
  reduce_over_tiles(params, [](Channels<kHeadSize>& channels, int channel, Summary whole) {
    channels.key_means[channel] = whole.key_mean;
    channels.value_means[channel] = whole.value_mean;
    channels.value_scales[channel] = scale_for(
        ptx::max(whole.highest_value - whole.value_mean, whole.value_mean - whole.lowest_value));
  });
}

// 16-bit values lie on a grid, so their rounding errors do not average out. That is little, but so
// is an average over many keys. The quantiser has summarised what it wrote, which ought to have a
// mean of zero, and the mean that is added back makes up for the difference.
template <int kHeadSize>
JAX_ATTN_DEVICE void run_kernel(CorrectMeans<kHeadSize>, const QuantiserParams<kHeadSize>& params) {
  reduce_over_tiles(params, [](Channels<kHeadSize>& channels, int channel, Summary rounded) {
    channels.value_means[channel] -= rounded.value_mean * channels.value_scales[channel];
  });
}

}  // namespace jax_attn::fp8
