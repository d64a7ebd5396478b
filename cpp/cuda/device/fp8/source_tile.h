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

// A tile's keys or values. Most tiles overhang nothing, and to test each of their loads would take
// a third of a pass's instructions.
template <class Element, bool kIsWhole>
struct SourceRows {
  warp::GlobalRows<const Element> array;

  JAX_ATTN_DEVICE bool has(int row) const { return kIsWhole || array.rows.contains(row); }

  // Zeros where the array has none.
  template <int kCount>
  JAX_ATTN_DEVICE warp::Run<Element, kCount> load(int row, int column) const {
    if constexpr (kIsWhole) return warp::Run<Element, kCount>::at(array.at(row, column));
    return warp::load_run<kCount>(array, row, column);
  }
};

// A thread's patch of the values, as it was read.
template <class Element, int kHeadSize>
struct ValuePatch : Patch<kHeadSize> {
  warp::Run<Element, kPatchChannels> values[kChunkTerms];

  template <bool kIsWhole>
  JAX_ATTN_DEVICE explicit ValuePatch(const SourceRows<Element, kIsWhole>& rows) {
#pragma unroll
    for (int index = 0; index < kChunkTerms; ++index)
      values[index] = rows.template load<kPatchChannels>(this->key(index), this->first_channel);
  }
};

// The tile that a block takes. Neighbouring blocks take its heads, which are neighbours in memory.
template <class Element, int kHeadSize>
class SourceTile {
 public:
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

  // Calls `visit(keys, values)` with SourceRows, which are of one kind in the whole block.
  template <class Visit>
  JAX_ATTN_DEVICE void with_rows(Visit visit) const {
    const Problem& problem = params_.problem;
    const auto keys = rows(params_.buffers.key, problem.key_layout());
    const auto values = rows(params_.buffers.value, problem.value_layout());
    if (first_key() >= 0 && lesser(problem.head_size, problem.value_head_size) == kHeadSize) {
      visit(SourceRows<Element, true>{keys}, SourceRows<Element, true>{values});
    } else {
      visit(SourceRows<Element, false>{keys}, SourceRows<Element, false>{values});
    }
  }

 private:
  JAX_ATTN_DEVICE warp::GlobalRows<const Element> rows(const void* data, Layout layout) const {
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
