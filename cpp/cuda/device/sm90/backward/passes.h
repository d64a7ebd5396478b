// The memory-bound kernels before and after the main backward kernel.
#pragma once

#include <cstdint>

#include "core/buffers.h"
#include "core/centring.h"
#include "cuda/device/passes/beside_centres.h"
#include "cuda/device/sm90/backward/params.h"
#include "cuda/device/sm90/backward/shape.h"
#include "cuda/device/warp/global_rows.h"

namespace jax_attn::sm90 {

// One query tile of one head. Neighbouring blocks take neighbouring heads, as memory has them.
struct PassTile {
  Sequence sequence;
  int head;
  int first_query;
  bool live;
  int sequence_index;

  template <class Scratch>
  JAX_ATTN_DEVICE explicit PassTile(const PassParams<Scratch>& params) {
    const Problem& problem = params.problem;
    const int slot = ptx::block_index() / problem.query_heads % params.slots;
    const int batch = ptx::block_index() / problem.query_heads / params.slots;
    const HeldTile tile = TileSlots{problem, Side::kQueries, Scratch::kTile}.tile_in(batch, slot);
    sequence = tile.sequence;
    head = ptx::block_index() % problem.query_heads;
    first_query = tile.rows.begin;
    live = first_query < sequence.visibility.rows;
    sequence_index = tile.place.sequence;
  }

  // The index of the group that has this row of the tile.
  template <class Groups>
  JAX_ATTN_DEVICE int group_of(const Problem& problem, Groups groups, int row) const {
    return groups.first_of_queries(problem, sequence, sequence_index, head) +
           groups.from(first_query) + row / Groups::kRows;
  }

  template <class Scratch>
  JAX_ATTN_DEVICE int first_pair(const Problem& problem, const Scratch& scratch) const {
    return scratch.first_pair(problem, sequence, sequence_index, head) +
           scratch.pairs.from(first_query);
  }

  // So many of its first groups lie before the sequence.
  template <class Groups>
  JAX_ATTN_DEVICE int absent(Groups groups) const {
    return greater(-groups.from(first_query), 0);
  }
};

template <class Scratch>
JAX_ATTN_DEVICE void clear_query_gradient(const PassParams<Scratch>& params, const PassTile& tile) {
  constexpr int kPlaneVectors = Scratch::kTile / 2 * QueryGradientSector::kVectors;
  const auto pairs = params.scratch.pairs;
  QueryGradientSector* const sectors =
      params.scratch.query_gradient + tile.first_pair(params.problem, params.scratch);
#pragma unroll
  for (int first = 0; first < pairs.kPlanes * kPlaneVectors; first += kPassThreads) {
    const uint32_t own = first + ptx::thread_index();
    const int plane = own / kPlaneVectors, vector = own % kPlaneVectors;
    if (vector >= tile.absent(pairs) * QueryGradientSector::kVectors)
      ptx::store_global(sectors[plane * pairs.per_plane].vectors + vector, float4{});
  }
}

// Without an epilogue, nothing else writes dQ of a tile that sees no key.
template <class Element, class Scratch>
JAX_ATTN_DEVICE void clear_unvisited(const PassParams<Scratch>& params, const PassTile& tile) {
  const Interval queries = Interval::of_size(tile.first_query, Scratch::kTile);
  if (!tile.sequence.visibility.seen_by_any(queries).empty()) return;
  const auto target =
      warp::GlobalRows<Element>::of(params.buffers.d_query, params.problem.query_layout(),
                                    tile.sequence.batch, tile.head, tile.sequence.queries)
          .from(tile.first_query);
  constexpr int kRowChunks = Scratch::kChannels / kChunkColumns;
#pragma unroll 1
  for (int chunk = ptx::thread_index(); chunk < Scratch::kTile * kRowChunks;
       chunk += kPassThreads) {
    const int row = chunk / kRowChunks, column = chunk % kRowChunks * kChunkColumns;
    if (target.has(row, column))
      ptx::store_global(reinterpret_cast<uint4*>(target.at(row, column)), uint4{});
  }
}

// Gathers each query's statistics, and clears the sums of dQ and the count of claimed work.
template <class Element, class Scratch, int kValueSize>
JAX_ATTN_DEVICE void run_kernel(BackwardPrologue<Element, Scratch, kValueSize>,
                                const PassParams<Scratch>& params) {
  constexpr int kQueries = Scratch::kTile;
  // A row's lanes are a power of two. Where its chunks are not, each lane takes several.
  constexpr int kRowChunks = kValueSize / kChunkColumns;
  constexpr int kRowLanes = kValueSize % kPanelColumns == 0 ? kRowChunks : kPassThreads / kQueries;
  constexpr int kLaneChunks = ceil_div(kRowChunks, kRowLanes);
  constexpr int kRowsAtOnce = kPassThreads / kRowLanes;
  constexpr int kRounds = kQueries / kRowsAtOnce;
  static_assert(kRounds * kRowsAtOnce == kQueries, "whole warps take whole rows");
  static_assert(kRounds <= kRowLanes, "a row's lanes write one round's result each");

  const Problem& problem = params.problem;
  const BackwardBuffers& buffers = params.buffers;
  passes::start_beside_centres(buffers);
  const int thread = ptx::thread_index();
  if (ptx::block_index() == 0 && thread == 0) ptx::store_global(params.claimed, 0);
  const PassTile tile(params);
  const Interval extent = tile.sequence.queries;

  const int lane = thread % kRowLanes;
  uint4 out[kRounds * kLaneChunks] = {}, d_out[kRounds * kLaneChunks] = {};
#pragma unroll
  for (int i = 0; i < kRounds * kLaneChunks; ++i) {
    const int query = tile.first_query + i / kLaneChunks * kRowsAtOnce + thread / kRowLanes;
    const int column = (i % kLaneChunks * kRowLanes + lane) * kChunkColumns;
    if (!tile.live || query < 0 || column >= problem.value_head_size) continue;
    const int64_t offset =
        problem.out_layout().offset(tile.sequence.batch, extent.begin + query, tile.head) + column;
    out[i] = warp::load_chunk<Element>(buffers.out, offset);
    d_out[i] = warp::load_chunk<Element>(buffers.d_out, offset);
  }

  const int own_row = lane * kRowsAtOnce + thread / kRowLanes;
  const int64_t row = problem.row_offset(tile.sequence, tile.head) + tile.first_query + own_row;
  const bool has_row =
      lane < kRounds && Interval{0, extent.size()}.contains(tile.first_query + own_row);
  RowStatistics statistics = has_row ? RowStatistics::before_dot(buffers, row) : RowStatistics{};

  if (tile.live && params.scratch.query_gradient) clear_query_gradient(params, tile);
  if (params.scratch.block_sums) clear_unvisited<Element>(params, tile);

  float own_dot = 0.0f;
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    float sum = 0.0f;
#pragma unroll
    for (int i = round * kLaneChunks; i < (round + 1) * kLaneChunks; ++i)
      sum += warp::dot<Element>(out[i], d_out[i]);
#pragma unroll
    for (int distance = kRowLanes / 2; distance > 0; distance /= 2) {
      sum += ptx::shuffle_xor(sum, distance);
    }
    if (lane == round) own_dot = sum;
  }
  statistics = statistics.with_dot(own_dot, buffers.gain_in<Element>(tile.sequence.batch));
  if (has_row) {
    params.statistics.store(row, statistics);
    CentredRow(problem, buffers, tile.sequence, tile.head, tile.first_query + own_row)
        .start_sums(statistics);
  }
  const auto groups = params.scratch.statistics_groups;
  if (tile.live && lane < kRounds && own_row / groups.kRows >= tile.absent(groups)) {
    uint32_t word = 0;
    if (Scratch::kHasWords && has_row)
      word = problem.dropout ? problem.dropout.query_words[row]
                             : ptx::bits_of(RowStatistics::far_reference(buffers.lse[row]));
    params.scratch.statistics[tile.group_of(problem, groups, own_row)].set(own_row % groups.kRows,
                                                                           statistics, word);
  }
  passes::outlast_centres();
}

template <class Element>
struct alignas(16) Correction {
  const Element* centre;
  float excess;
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
    const uint32_t index = round * kQuads + ptx::thread_index() / warp::kQuadLanes;
    return {int(index / (kWarpPairs * kInPair) * kWarpPairs + index % kWarpPairs),
            int(index / kWarpPairs % kInPair * kChannels)};
  }
};

// Corrects, scales and rounds the sums of dQ, and puts them into the array's order.
template <class Element, class Scratch>
JAX_ATTN_DEVICE void run_kernel(FinishQueryGradient<Element, Scratch>,
                                const PassParams<Scratch>& params) {
  using Piece = EpiloguePiece<Scratch>;
  constexpr int kRounds = Piece::kRounds;
  const Problem& problem = params.problem;
  const BackwardBuffers& buffers = params.buffers;
  const PassTile tile(params);
  const Interval extent{0, tile.sequence.queries.size()};
  if (tile.first_query >= extent.end) return;
  const int lane = warp::lane_in_quad();

  const int first_pair = tile.first_pair(problem, params.scratch);
  float4 sums[kRounds][2] = {};
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const Piece piece = Piece::of(round);
    if (!tile.live || piece.pair < tile.absent(params.scratch.pairs)) continue;
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const int channel = lane / 2 * 4 + 2 * j + lane % 2;
      const int plane = params.scratch.plane_of(piece.first_channel, channel);
      sums[round][j] =
          ptx::load_global(params.scratch.vector(plane + first_pair + piece.pair, channel));
    }
  }

  // While those are on their way, one thread finds each query's correction.
  auto& corrections = ptx::shared_storage<Correction<Element>[Scratch::kTile]>();
  if (const int row = ptx::thread_index(); row < Scratch::kTile) {
    Correction<Element> own{};
    if (buffers.centring && tile.live && tile.first_query + row >= 0) {
      const CentredRow centred(problem, buffers, tile.sequence, tile.head, tile.first_query + row);
      own.excess = centred.excess();
      if (own.excess != 0.0f) own.centre = centred.centre<Element>();
    }
    corrections[row] = own;
  }
  const float factor = buffers.query_gradient_factor(problem, tile.sequence.batch);
  const auto target =
      warp::GlobalRows<Element>::of(buffers.d_query, problem.query_layout(), tile.sequence.batch,
                                    tile.head, tile.sequence.queries)
          .from(tile.first_query);
  ptx::sync_block();

  // Neighbouring lanes swap two channels, after which each has four in a row.
  const bool is_odd = lane % 2;
#pragma unroll
  for (int i = 0; i < 2 * kRounds; ++i) {
    const int round = i / 2, query = i % 2;
    const Piece piece = Piece::of(round);
    const int row = 2 * piece.pair + query;
    const int channel = piece.first_channel + lane / 2 * 4 + is_odd * 8;
    float values[4];
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const float4 vector = sums[round][j];
      const float low = query == 0 ? vector.x : vector.y, high = query == 0 ? vector.z : vector.w;
      const float received = ptx::shuffle_xor(is_odd ? low : high, 1);
      values[2 * j] = is_odd ? received : low, values[2 * j + 1] = is_odd ? high : received;
    }
    const bool exists = target.has(row, channel);
    const Correction<Element> correction = corrections[row];
    using Centre = warp::Run<Element, 4>;
    const Centre centre =
        exists && correction.centre ? Centre::at(correction.centre + channel) : Centre{};
#pragma unroll
    for (int j = 0; j < 4; ++j) values[j] = (values[j] - correction.excess * centre[j]) * factor;
    if (exists) {
      ptx::store_global(reinterpret_cast<uint2*>(target.at(row, channel)),
                        uint2{ptx::pack<Element>(values[0], values[1]),
                              ptx::pack<Element>(values[2], values[3])});
    }
  }
}

}  // namespace jax_attn::sm90
