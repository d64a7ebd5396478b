// How the float32 sums of dQ become the result: corrected, scaled, rounded and in the array's
// order.
#pragma once

#include <cstdint>

#include "core/centring.h"
#include "cuda/device/sm90/backward/params.h"
#include "cuda/device/warp/global_rows.h"

namespace jax_attn::sm90 {

// See core/centring.h.
template <class Element>
struct alignas(16) Correction {
  const Element* centre;
  float excess;

  JAX_ATTN_DEVICE static Correction of(const CentredRow& row) {
    const float excess = row.excess();
    return {excess == 0.0f ? nullptr : row.centre<Element>(), excess};
  }
};

// What a quad of the epilogue takes: 16 channels of a pair of queries. A warp has four pairs by 32
// channels, so that it reads whole cache lines and writes halves.
template <class Scratch>
struct EpiloguePiece {
  static constexpr int kChannels = warp::kRows, kWarpPairs = 4;
  static constexpr int kInPair = Scratch::kChannels / kChannels;
  static constexpr int kQuads = kPassThreads / warp::kQuadLanes;
  static constexpr int kRounds = Scratch::kTile / 2 * kInPair / kQuads;
  static_assert(kRounds * kQuads == Scratch::kTile / 2 * kInPair, "every quad has as many");

  int pair;
  int first_channel;

  JAX_ATTN_DEVICE static EpiloguePiece of(int round) {
    const uint32_t index = round * kQuads + ptx::thread_index() % kPassThreads / warp::kQuadLanes;
    return {int(index / (kWarpPairs * kInPair) * kWarpPairs + index % kWarpPairs),
            int(index / kWarpPairs % kInPair * kChannels)};
  }
};

// The sums of one tile of queries, spread over kPassThreads threads.
template <class Element, class Scratch>
class QuerySumTile {
  using Piece = EpiloguePiece<Scratch>;

 public:
  // The pairs before `absent` count as zeros, and are not read.
  JAX_ATTN_DEVICE void load(const Scratch& scratch, int first_pair, int absent) {
    const int lane = warp::lane_in_quad();
#pragma unroll
    for (int i = 0; i < 2 * Piece::kRounds; ++i) {
      const Piece piece = Piece::of(i / 2);
      const int channel = lane / 2 * 4 + i % 2 * 2 + lane % 2;
      const int sector = scratch.plane_of(piece.first_channel, channel) + first_pair + piece.pair;
      sums_[i / 2][i % 2] =
          piece.pair < absent ? float4{} : ptx::load_through_l2(scratch.vector(sector, channel));
    }
  }

  // `correction_of(row)` is asked only for rows of the target.
  template <class CorrectionOf>
  JAX_ATTN_DEVICE void store(const warp::GlobalRows<Element>& target, float factor,
                             CorrectionOf correction_of) const {
    // Neighbouring lanes swap two channels, after which each has four in a row.
    const int lane = warp::lane_in_quad();
    const bool is_odd = lane % 2;
#pragma unroll
    for (int i = 0; i < 2 * Piece::kRounds; ++i) {
      const int round = i / 2, query = i % 2;
      const Piece piece = Piece::of(round);
      const int row = 2 * piece.pair + query;
      const int channel = piece.first_channel + lane / 2 * 4 + is_odd * 8;
      float values[4];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const float4 vector = sums_[round][j];
        const float low = query == 0 ? vector.x : vector.y, high = query == 0 ? vector.z : vector.w;
        const float received = ptx::shuffle_xor(is_odd ? low : high, 1);
        values[2 * j] = is_odd ? received : low, values[2 * j + 1] = is_odd ? high : received;
      }
      const bool exists = target.has(row, channel);
      const Correction<Element> correction = exists ? correction_of(row) : Correction<Element>{};
      using Centre = warp::Run<Element, 4>;
      const Centre centre = correction.centre ? Centre::at(correction.centre + channel) : Centre{};
#pragma unroll
      for (int j = 0; j < 4; ++j) values[j] = (values[j] - correction.excess * centre[j]) * factor;
      if (exists) {
        ptx::store_global(reinterpret_cast<uint2*>(target.at(row, channel)),
                          uint2{ptx::pack<Element>(values[0], values[1]),
                                ptx::pack<Element>(values[2], values[3])});
      }
    }
  }

 private:
  float4 sums_[Piece::kRounds][2];
};

}  // namespace jax_attn::sm90
