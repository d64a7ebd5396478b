// What a wave holds in registers, in fragments of 16 positions.
//
// Every product has the streamed side on the left and the held side on the right. So all of a
// lane's scores belong to one held position, and are the right operand of the next product as they
// lie. A sum may run in any order, so positions and channels are dealt out in runs that load whole.
#pragma once

#include <cstdint>

#include "rocm/cdna/lanes.h"
#include "rocm/cdna/rounding.h"
#include "rocm/isa/mfma.h"

namespace jax_attn::cdna {

using isa::Accumulator;
using isa::Operand;

inline constexpr int kLaneElements = 4;  // of an operand or an accumulator

// The widest load: two operands.
using Chunk = isa::Words<4>;
static_assert(sizeof(Chunk) == kChunkChannels * kElementBytes);

template <class Element, NaNs kNaNs = NaNs::kKept>
JAX_ATTN_DEVICE Operand to_operand(Accumulator values, Rounding rounding = Rounding::kNearestEven) {
  return {round_pair<Element, kNaNs>(values.x, values.y, rounding),
          round_pair<Element, kNaNs>(values.z, values.w, rounding)};
}

template <class Element>
JAX_ATTN_DEVICE float sum_of(Operand operand) {
  return (widen<Element>(operand.x, 0) + widen<Element>(operand.x, 1)) +
         (widen<Element>(operand.y, 0) + widen<Element>(operand.y, 1));
}

// A lane has scores for one run of a streamed tile: a quarter of it, four in each fragment.
template <int kStreamed>
struct Runs {
  static constexpr int kSize = kStreamed / Lane::kQuarters, kFragments = kStreamed / kFragment;

  JAX_ATTN_DEVICE static int first(int quarter, int fragment = 0) {
    return quarter * kSize + fragment * kLaneElements;
  }

  // The position that a lane gives to the product that makes those scores.
  JAX_ATTN_DEVICE static int operand_row(Lane lane, int fragment) {
    return first(lane.row / kLaneElements, fragment) + lane.row % kLaneElements;
  }
};

// A fragment as the operand of a product over its channels: a quarter of one row in each lane.
template <int kHead>
struct Rows {
  static constexpr int kChunks = kHead / kChunkChannels / Lane::kQuarters;

  Chunk chunks[kChunks];

  // Which of the row's chunks that is. On gfx942 a lane takes them in neighbouring pairs, which its
  // LDS serves without conflicts.
  JAX_ATTN_DEVICE static int place(Lane lane, int chunk) {
    if (isa::kTarget == Architecture::kGfx950) return chunk * Lane::kQuarters + lane.quarter;
    return (chunk / 2 * Lane::kQuarters + lane.quarter) * 2 + chunk % 2;
  }

  // With zeros from `channels` on, which is 0 for a row that does not exist.
  template <class Element>
  JAX_ATTN_DEVICE static Rows load(Lane lane, const Element* row, int channels) {
    Rows rows{};
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const int channel = place(lane, i) * kChunkChannels;
      if (channel < channels) rows.chunks[i] = *reinterpret_cast<const Chunk*>(row + channel);
    }
    return rows;
  }

  // By 1, -1 or 0, for either 16-bit type.
  JAX_ATTN_DEVICE Rows times(float sign) const {
    const uint32_t flipped = sign < 0.0f ? 0x80008000 : 0, kept = sign == 0.0f ? 0 : ~0u;
    Rows product;
#pragma unroll
    for (int i = 0; i < kChunks; ++i) product.chunks[i] = (chunks[i] ^ flipped) & kept;
    return product;
  }

  // Of two whole rows.
  template <class Element>
  JAX_ATTN_DEVICE float dot(Lane lane, const Rows& other) const {
    float sum = 0.0f;
#pragma unroll
    for (int i = 0; i < kChunks * kChunkChannels; ++i) {
      const int chunk = i / kChunkChannels, word = i % kChunkChannels / 2;
      sum += widen<Element>(chunks[chunk][word], i % 2) *
             widen<Element>(other.chunks[chunk][word], i % 2);
    }
    return lane.row_sum(sum);
  }
};

template <class Element>
JAX_ATTN_DEVICE void add_scores(Accumulator& scores, Chunk streamed, Chunk held) {
  scores = isa::mfma<Element>(streamed, held, scores);
}

// Where a lane's bit is clear.
JAX_ATTN_DEVICE void replace_hidden(Accumulator& values, uint32_t visible, int fragment,
                                    float with) {
#pragma unroll
  for (int i = 0; i < kLaneElements; ++i) {
    if (!(visible >> (fragment * kLaneElements + i) & 1)) values[i] = with;
  }
}

// Likewise, with zeros.
template <int kFragments>
JAX_ATTN_DEVICE void keep_only(Operand (&weights)[kFragments], uint32_t kept) {
#pragma unroll
  for (int pair = 0; pair < 2 * kFragments; ++pair) {
    const auto all_if = [&](int bit) { return 0u - (kept >> (2 * pair + bit) & 1); };
    weights[pair / 2][pair % 2] &= isa::low_halves(all_if(0), all_if(1));
  }
}

}  // namespace jax_attn::cdna
