// The kernel that turns keys and values into FP8 tiles.
#pragma once

#include <cstdint>

#include "cuda/device/fp8/source_tile.h"
#include "cuda/device/passes/lanes.h"
#include "gpu/block_sums.h"

namespace jax_attn::fp8 {

template <int kHeadSize>
struct QuantiserStorage {
  SummaryStorage<kHeadSize> summaries;
  float largest[kQuantiserThreads<kHeadSize> / warp::kThreads];
};

JAX_ATTN_DEVICE uint4 round_chunk(const float (&terms)[kChunkTerms], float factor) {
  const auto word = [&](int first) {
    return ptx::pack_float8(terms[first] * factor, terms[first + 1] * factor,
                            terms[first + 2] * factor, terms[first + 3] * factor);
  };
  return {word(0), word(4), word(8), word(12)};
}

JAX_ATTN_DEVICE float sum_of(uint4 chunk) {
  float sum = 0.0f;
  const uint32_t words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
  for (const uint32_t word : words) {
#pragma unroll
    for (int i = 0; i < 4; ++i) sum += ptx::widen<Float16>(ptx::widen_float8(word, i / 2), i % 2);
  }
  return sum;
}

// A thread takes the same chunk of several keys. Returns the tile's scale.
template <class Element, int kHeadSize, class Rows>
JAX_ATTN_DEVICE float quantise_keys(const SourceTile<Element, kHeadSize>& source, const Rows& keys,
                                    Matrix<kTileKeys, kHeadSize>& target) {
  constexpr int kChunks = kHeadSize / kChunkTerms, kHalf = kChunkTerms / 2;
  constexpr int kKeysAtOnce = kQuantiserThreads<kHeadSize> / kChunks,
                kRounds = kTileKeys / kKeysAtOnce;
  const int chunk = ptx::thread_index() % kChunks, first_row = ptx::thread_index() / kChunks;
  const float* const means = source.channels().key_means + chunk * kChunkTerms;

  float centred[kRounds][kChunkTerms];
  float largest = 0.0f;
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int row = first_row + round * kKeysAtOnce;
#pragma unroll
    for (int first = 0; first < kChunkTerms; first += kHalf) {
      const auto key = keys.template load<kHalf>(row, chunk * kChunkTerms + first);
      const auto mean = warp::Run<float, kHalf>::at(means + first);
#pragma unroll
      for (int i = 0; i < kHalf; ++i) {
        centred[round][first + i] = keys.has(row) ? key[i] - mean[i] : 0.0f;
        largest = ptx::max(largest, fabsf(centred[round][first + i]));
      }
    }
  }
  auto& shared = ptx::shared_storage<QuantiserStorage<kHeadSize>>();
  const float scale = scale_for(gpu::over_block<passes::Lanes>(largest, shared.largest, ptx::max));
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    ptx::store_global(&target.chunks[chunk][first_row + round * kKeysAtOnce],
                      round_chunk(centred[round], ptx::reciprocal(scale)));
  }
  return scale;
}

// A patch is one chunk of each of its channels, so the transposition happens in registers.
template <class Element, int kHeadSize, class Rows>
JAX_ATTN_DEVICE void quantise_values(const SourceTile<Element, kHeadSize>& source,
                                     const Rows& values,
                                     Matrix<kValueSize<kHeadSize>, kTileKeys>& target,
                                     Summary (&rounded)[kPatchChannels]) {
  using Floats = warp::Run<float, kPatchChannels>;
  const ValuePatch<Element, kHeadSize> patch(values);
  if (kValueSize<kHeadSize> < kHeadSize && patch.first_channel >= kValueSize<kHeadSize>) return;
  const Floats means = Floats::at(source.channels().value_means + patch.first_channel);
  const Floats scales = Floats::at(source.channels().value_scales + patch.first_channel);

#pragma unroll
  for (int i = 0; i < kPatchChannels; ++i) {
    float centred[kChunkTerms];
#pragma unroll
    for (int term = 0; term < kChunkTerms; ++term) {
      const int index = key_of_term(term);
      centred[term] = values.has(patch.key(index)) ? patch.values[index][i] - means[i] : 0.0f;
    }
    const uint4 chunk = round_chunk(centred, ptx::reciprocal(scales[i]));
    ptx::store_global(&target.chunks[patch.row][patch.first_channel + i], chunk);
    rounded[i].value_mean = sum_of(chunk) * ptx::reciprocal(source.sequence_keys());
  }
}

// From the last tile to the first, since what the summaries read last is still in L2.
template <class Element, int kHeadSize>
JAX_ATTN_DEVICE void run_kernel(Quantise<Element, kHeadSize>,
                                const QuantiserParams<kHeadSize>& params) {
  const SourceTile<Element, kHeadSize> source(params, ptx::block_count() - 1 - ptx::block_index());
  if (!source.is_live()) return;
  Tile<kHeadSize>& tile = params.quantised.tiles[source.index()];
  Summary rounded[kPatchChannels];
  source.with_rows([&](const auto&, const auto& values) {
    quantise_values(source, values, tile.values, rounded);
  });
  ptx::shared_storage<QuantiserStorage<kHeadSize>>().summaries.combine(
      rounded, params.summaries + source.index() * kHeadSize);
  source.with_rows([&](const auto& keys, const auto&) {
    const float key_scale = quantise_keys(source, keys, tile.keys);
    if (ptx::thread_index() == 0) tile.label = {key_scale, source.first_key()};
  });
}

}  // namespace jax_attn::fp8
