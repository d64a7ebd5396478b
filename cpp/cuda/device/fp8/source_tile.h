// What the passes over keys and values share: a block's and a thread's share.
#pragma once

#include <cstdint>

#include "core/buffers.h"
#include "cuda/device/fp8/config.h"
#include "cuda/device/warp/global_rows.h"

namespace jax_attn::fp8 {

JAX_ATTN_DEVICE void include(Summary& summary, Summary more) {
  summary.key_mean += more.key_mean;
  summary.value_mean += more.value_mean;
  summary.lowest_value = ptx::min(summary.lowest_value, more.lowest_value);
  summary.highest_value = ptx::max(summary.highest_value, more.highest_value);
}

template <int kHeadSize>
struct Patch {
  const int row = ptx::thread_index() / (kHeadSize / kPatchChannels);
  const int first_channel = ptx::thread_index() % (kHeadSize / kPatchChannels) * kPatchChannels;

  JAX_ATTN_DEVICE int key(int index) const { return row * kChunkTerms + index; }
};

// The tile that a block takes. Neighbouring blocks take its heads, which are neighbours in memory.
template <class Element, int kHeadSize>
class SourceTile {
 public:
  using Rows = warp::GlobalRows<const Element>;

  JAX_ATTN_DEVICE SourceTile(const QuantiserParams<kHeadSize>& params, uint32_t block)
      : params_(params), head_(block % params.problem.key_heads) {
    const TileSlots slots = Quantised<kHeadSize>::slots(params.problem);
    const uint32_t slot = block / params.problem.key_heads;
    tile_ = slots.tile_in(slot / slots.live_count(), slot % slots.live_count());
  }

  JAX_ATTN_DEVICE int first_key() const { return tile_.rows.begin; }
  JAX_ATTN_DEVICE int sequence_keys() const { return tile_.sequence.live(Side::kKeys); }
  JAX_ATTN_DEVICE bool is_live() const { return first_key() < sequence_keys(); }

  JAX_ATTN_DEVICE int64_t index() const {
    return Quantised<kHeadSize>::first_tile(params_.problem, tile_.sequence, tile_.place.sequence,
                                            head_) +
           tile_.place.tile;
  }

  JAX_ATTN_DEVICE const Channels<kHeadSize>& channels() const {
    return params_.quantised.channels_of(params_.problem, tile_.sequence, tile_.place.sequence,
                                         head_);
  }

  JAX_ATTN_DEVICE Rows keys() const {
    return rows(params_.buffers.key, params_.problem.key_layout());
  }
  JAX_ATTN_DEVICE Rows values() const {
    return rows(params_.buffers.value, params_.problem.value_layout());
  }

 private:
  JAX_ATTN_DEVICE Rows rows(const void* data, Layout layout) const {
    return warp::input_rows<Element>(data, layout, tile_.sequence, Side::kKeys, head_)
        .from(first_key());
  }

  const QuantiserParams<kHeadSize>& params_;
  const int head_;
  HeldTile tile_;
};

template <int kHeadSize>
struct SummaryStorage {
  Summary parts[kPatchRows][kHeadSize];

  // Every thread gives those of its patch, and the tile's go to `target`.
  JAX_ATTN_DEVICE void combine(const Summary (&own)[kPatchChannels], Summary* target) {
    const Patch<kHeadSize> patch;
#pragma unroll
    for (int i = 0; i < kPatchChannels; ++i) parts[patch.row][patch.first_channel + i] = own[i];
    ptx::sync_block();
    const int channel = ptx::thread_index();
    if (channel >= kHeadSize) return;
    Summary whole;
    for (const auto& part : parts) include(whole, part[channel]);
    target[channel] = whole;
  }
};

}  // namespace jax_attn::fp8
