// What a wave holds in registers, in fragments of 16 positions.
//
// Every product has the streamed side on the left and the held side on the right. So all of a
// lane's scores belong to one held position, and are the right operand of the next product as they
// lie. A sum may run in any order, so positions and channels are dealt out in runs that load whole.
#pragma once

#include <cstdint>

#include "rocm/gfx942/lanes.h"
#include "rocm/gfx942/rounding.h"
#include "rocm/isa/mfma.h"

namespace jax_attn::gfx942 {

using isa::Accumulator;
using isa::Operand;

inline constexpr int kLaneElements = 4;  // of an operand or an accumulator

// The widest load: two operands.
using Chunk = isa::Words<4>;
static_assert(sizeof(Chunk) == kChunkChannels * kElementBytes);

JAX_ATTN_DEVICE Operand half_of(Chunk chunk, int half) { return half == 0 ? chunk.xy : chunk.zw; }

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

  // Which of the row's chunks that is. A lane takes them in neighbouring pairs.
  JAX_ATTN_DEVICE static int place(Lane lane, int chunk) {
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
  scores = isa::mfma<Element>(streamed.xy, held.xy, scores);
  scores = isa::mfma<Element>(streamed.zw, held.zw, scores);
}

// A streamed fragment as the operand of a product over its positions. A lane loads a few channels
// of its four positions, and each word of them makes two operands.
template <int kHead>
struct Columns {
  static constexpr int kLaneChannels = kHead / kFragment, kWords = kLaneChannels / 2;
  using Piece = isa::Words<kWords>;

  Piece positions[kLaneElements];

  JAX_ATTN_DEVICE static int first_channel(Lane lane) { return lane.row * kLaneChannels; }

  JAX_ATTN_DEVICE Chunk transposed(int word) const {
    const uint32_t a = positions[0][word], b = positions[1][word];
    const uint32_t c = positions[2][word], d = positions[3][word];
    return {isa::low_halves(a, b), isa::low_halves(c, d), isa::high_halves(a, b),
            isa::high_halves(c, d)};
  }
};

// One of the ValueGroups: those operands for each word, as a quarter of the wave loads them.
template <int kHead>
struct ValueGroup {
  Chunk chunks[Columns<kHead>::kWords][kFragment];
};

// The sums of those products. A lane ends with a contiguous quarter of its held row.
template <class Element, int kHead>
class WeightedSums {
  static constexpr int kParts = Columns<kHead>::kLaneChannels, kOwn = kHead / Lane::kQuarters;

 public:
  JAX_ATTN_DEVICE void add(int word, Chunk transposed, Operand weights) {
    parts_[2 * word] = isa::mfma<Element>(transposed.xy, weights, parts_[2 * word]);
    parts_[2 * word + 1] = isa::mfma<Element>(transposed.zw, weights, parts_[2 * word + 1]);
  }

  JAX_ATTN_DEVICE void scale(float factor) {
#pragma unroll
    for (Accumulator& part : parts_) part *= factor;
  }

  // Subtracts a multiple of a row that has so many channels.
  JAX_ATTN_DEVICE void subtract(Lane lane, const Element* row, int channels, float factor) {
#pragma unroll
    for (int first = 0; first < kOwn; first += kChunkChannels) {
      const int channel = lesser(lane.quarter * kOwn + first, channels - kChunkChannels);
      const Chunk chunk = *reinterpret_cast<const Chunk*>(row + channel);
#pragma unroll
      for (int i = 0; i < kChunkChannels; ++i)
        parts_[(first + i) % kParts][(first + i) / kParts] -=
            factor * widen<Element>(chunk[i / 2], i % 2);
    }
  }

  // Nothing from `channels` on.
  JAX_ATTN_DEVICE void store(Lane lane, Element* row, int channels, float factor,
                             Rounding rounding = Rounding::kNearestEven) const {
#pragma unroll
    for (int i = 0; i < kOwn; i += kChunkChannels) {
      const int channel = lane.quarter * kOwn + i;
      if (channel >= channels) continue;
      Chunk chunk;
      chunk.xy = to_operand<Element>(four_from(i) * factor, rounding);
      chunk.zw = to_operand<Element>(four_from(i + kLaneElements) * factor, rounding);
      *reinterpret_cast<Chunk*>(row + channel) = chunk;
    }
  }

  JAX_ATTN_DEVICE void store_unrounded(Lane lane, float* row, int channels, float factor) const {
#pragma unroll
    for (int i = 0; i < kOwn; i += kLaneElements) {
      const int channel = lane.quarter * kOwn + i;
      if (channel < channels)
        *reinterpret_cast<Accumulator*>(row + channel) = four_from(i) * factor;
    }
  }

 private:
  JAX_ATTN_DEVICE Accumulator four_from(int own_channel) const {
    const int part = own_channel % kParts, element = own_channel / kParts;
    return {parts_[part][element], parts_[part + 1][element], parts_[part + 2][element],
            parts_[part + 3][element]};
  }

  Accumulator parts_[kParts] = {};
};

}  // namespace jax_attn::gfx942
