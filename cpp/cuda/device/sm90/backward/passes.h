// The memory-bound kernels before and after the main backward kernel.
#pragma once

#include <cstdint>

#include "core/buffers.h"
#include "core/centring.h"
#include "cuda/device/passes/beside_centres.h"
#include "cuda/device/sm90/backward/query_sums.h"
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
      params.scratch.query_gradient + tile.group_of(params.problem, pairs, 0);
#pragma unroll
  for (int first = 0; first < pairs.kPlanes * kPlaneVectors; first += kPassThreads) {
    const uint32_t own = first + ptx::thread_index();
    const int plane = own / kPlaneVectors, vector = own % kPlaneVectors;
    if (vector >= tile.absent(pairs) * QueryGradientSector::kVectors)
      ptx::store_global(sectors[plane * pairs.per_plane].vectors + vector, float4{});
  }
}

// Gathers each query's statistics, and clears the sums of dQ and the count of claimed work.
template <class Element, class Scratch, int kValueSize>
JAX_ATTN_DEVICE void run_kernel(BackwardPrologue<Element, Scratch, kValueSize>,
                                const PassParams<Scratch>& params) {
  constexpr int kQueries = Scratch::kTile;
  constexpr int kRowLanes = panels_for(kValueSize) * kPanelColumns / kChunkColumns;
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
  const int column = lane * kChunkColumns;
  uint4 out[kRounds] = {}, d_out[kRounds] = {};
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int query = tile.first_query + round * kRowsAtOnce + thread / kRowLanes;
    if (!tile.live || query < 0 || column >= problem.value_head_size) continue;
    const int64_t offset =
        problem.out_layout().offset(tile.sequence.batch, extent.begin + query, tile.head) + column;
    out[round] = warp::load_chunk<Element>(buffers.out, offset);
    d_out[round] = warp::load_chunk<Element>(buffers.d_out, offset);
  }

  const int own_row = lane * kRowsAtOnce + thread / kRowLanes;
  const int64_t row = problem.row_offset(tile.sequence, tile.head) + tile.first_query + own_row;
  const bool has_row =
      lane < kRounds && Interval{0, extent.size()}.contains(tile.first_query + own_row);
  RowStatistics statistics = has_row ? RowStatistics::before_dot(buffers, row) : RowStatistics{};

  if (tile.live && params.scratch.query_gradient) clear_query_gradient(params, tile);

  float own_dot = 0.0f;
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    float sum = warp::dot<Element>(out[round], d_out[round]);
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
    const bool has_word = Scratch::kHasWords && has_row && problem.dropout;
    params.scratch.statistics[tile.group_of(problem, groups, own_row)].set(
        own_row % groups.kRows, statistics, has_word ? problem.dropout.query_words[row] : 0);
  }
  passes::outlast_centres();
}

template <class Element, class Scratch>
JAX_ATTN_DEVICE void run_kernel(FinishQueryGradient<Element, Scratch>,
                                const PassParams<Scratch>& params) {
  const Problem& problem = params.problem;
  const BackwardBuffers& buffers = params.buffers;
  const PassTile tile(params);
  if (tile.first_query >= tile.sequence.queries.size()) return;
  const auto pairs = params.scratch.pairs;
  QuerySumTile<Element, Scratch> sums;
  sums.load(params.scratch, tile.group_of(problem, pairs, 0),
            tile.live ? tile.absent(pairs) : Scratch::kTile);

  // While those are on their way, one thread finds each query's correction.
  auto& corrections = ptx::shared_storage<Correction<Element>[Scratch::kTile]>();
  if (const int row = ptx::thread_index(); row < Scratch::kTile) {
    const int query = tile.first_query + row;
    corrections[row] =
        buffers.centring && tile.live && query >= 0
            ? Correction<Element>::of({problem, buffers, tile.sequence, tile.head, query})
            : Correction<Element>{};
  }
  const float factor = buffers.query_gradient_factor(problem, tile.sequence.batch);
  const auto target =
      warp::GlobalRows<Element>::of(buffers.d_query, problem.query_layout(), tile.sequence.batch,
                                    tile.head, tile.sequence.queries)
          .from(tile.first_query);
  ptx::sync_block();
  sums.store(target, factor, [&](int row) { return corrections[row]; });
}

}  // namespace jax_attn::sm90
