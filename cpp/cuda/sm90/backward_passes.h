// The memory-bound kernels before and after the main backward kernel.
#pragma once

#include <cstdint>

#include "core/buffers.h"
#include "cuda/passes/row_statistics.h"
#include "cuda/sm90/backward_shape.h"
#include "cuda/warp/global_rows.h"

namespace jax_attn::sm90 {

// A block of these kernels has the consumers' threads, so that it can read their registers' order.
inline constexpr int kPassThreads = BackwardRoles::kConsumers * kWarpgroupThreads;

template <class Scratch>
struct PassParams {
  Problem problem;
  BackwardBuffers buffers;
  Scratch scratch;
  cuda::StatisticsArrays statistics;
  int* claimed;
  int slots;  // of queries, in one head
};

// One query tile of one head. Neighbouring blocks take neighbouring heads, as memory has them.
struct PassTile {
  Sequence sequence;
  int head;
  int first_query;
  bool live;
  int index;  // in the scratch data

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
    index =
        params.scratch.first_index(problem, sequence, tile.place.sequence, head) + tile.place.tile;
  }

  // The sums of queries and channels that do not exist are neither cleared nor read.
  template <class Part>
  JAX_ATTN_DEVICE bool needs(int vector) const {
    const int consumer = warpgroup_index();
    const int end = first_query + Part::first_query(consumer) + (vector + 1) * Part::kVectorQueries;
    return end > 0 && Part::has_channels(consumer);
  }
};

template <class Scratch, class Visit>
JAX_ATTN_DEVICE void for_each_part(Visit visit) {
  visit(QueryGradientPart<Scratch::kTile, Scratch::kChannels, 0>{});
  if constexpr (kQueryGradientParts<Scratch::kChannels> == 2) {
    visit(QueryGradientPart<Scratch::kTile, Scratch::kChannels, 1>{});
  }
}

template <class Scratch>
JAX_ATTN_DEVICE void clear_query_gradient(const Scratch& scratch, const PassTile& tile) {
  auto& run = scratch.query_gradient[tile.index].runs[warp::index()];
  for_each_part<Scratch>([&]<class Part>(Part) {
#pragma unroll
    for (int vector = 0; vector < Part::kVectors; ++vector) {
      if (!tile.needs<Part>(vector)) continue;
      ptx::store_global(&run.vectors[Part::kFirstVector + vector][warp::lane()], float4{});
    }
  });
}

// Gathers each query's statistics, and clears the sums of dQ and the count of claimed work.
template <class Element, class Scratch, int kValueSize>
__global__ void __launch_bounds__(kPassThreads)
    backward_prologue_kernel(const __grid_constant__ PassParams<Scratch> params) {
  constexpr int kQueries = Scratch::kTile;
  constexpr int kRowLanes = panels_for(kValueSize) * kPanelColumns / kChunkColumns;
  constexpr int kRowsAtOnce = kPassThreads / kRowLanes;
  constexpr int kRounds = kQueries / kRowsAtOnce;
  static_assert(kRounds * kRowsAtOnce == kQueries, "whole warps take whole rows");
  static_assert(kRounds <= kRowLanes, "a row's lanes write one round's result each");

  const Problem& problem = params.problem;
  const BackwardBuffers& buffers = params.buffers;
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

  if (tile.live && params.scratch.query_gradient) clear_query_gradient(params.scratch, tile);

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
  statistics = statistics.with_dot(own_dot);
  if (has_row) params.statistics.store(row, statistics);
  if (tile.live && lane < kRounds) {
    auto& target = params.scratch.statistics[tile.index];
    ptx::store_global(&target.values[target.kNormaliser][own_row], statistics.normaliser);
    ptx::store_global(&target.values[target.kDelta][own_row], statistics.delta);
    if constexpr (Scratch::kHasWords) {
      const uint32_t word = has_row && problem.dropout ? problem.dropout.query_words[row] : 0;
      ptx::store_global(&target.values[target.kWord][own_row], ptx::float_from(word));
    }
  }
}

template <class Element, class Part, class WarpRun, class Staging>
JAX_ATTN_DEVICE void stage_query_gradient(const PassTile& tile, const WarpRun& run, float scale,
                                          Staging& staging) {
  Part part;
#pragma unroll
  for (int vector = 0; vector < Part::kVectors; ++vector) {
    const float4* const source = &run.vectors[Part::kFirstVector + vector][warp::lane()];
    const float4 sums = tile.needs<Part>(vector) ? ptx::load_global(source) : float4{};
    float* const values = part.sums.values + 4 * vector;
    values[0] = sums.x, values[1] = sums.y, values[2] = sums.z, values[3] = sums.w;
  }
  part.sums.scale(scale);
  Operand<Element, Part::kQueries> rounded;
  rounded.round_from(part.sums);
  const int consumer = warpgroup_index();
  store_transposed(rounded, staging, Part::first_query(consumer), Part::first_channel(consumer));
}

// Scales and rounds the sums of dQ, and puts them from the registers' order into the array's.
template <class Element, class Scratch>
__global__ void __launch_bounds__(kPassThreads)
    query_gradient_kernel(const __grid_constant__ PassParams<Scratch> params) {
  constexpr int kQueries = Scratch::kTile, kHeadSize = Scratch::kChannels;
  const Problem& problem = params.problem;
  const PassTile tile(params);
  auto& staging = ptx::shared_storage<SharedTile<Element, kQueries, kHeadSize>>();

  if (tile.live) {
    const auto& run = params.scratch.query_gradient[tile.index].runs[warp::index()];
    const float scale = problem.query_gradient_scale();
    for_each_part<Scratch>(
        [&]<class Part>(Part) { stage_query_gradient<Element, Part>(tile, run, scale, staging); });
    ptx::sync_block();
  }

  constexpr int kRowChunks = kHeadSize / kChunkColumns;
  const auto target =
      warp::GlobalRows<Element>::of(params.buffers.d_query, problem.query_layout(),
                                    tile.sequence.batch, tile.head, tile.sequence.queries)
          .from(tile.first_query);
#pragma unroll
  for (int first = 0; first < kQueries * kRowChunks; first += kPassThreads) {
    const uint32_t chunk = first + ptx::thread_index();
    const int row = chunk / kRowChunks, column = chunk % kRowChunks * kChunkColumns;
    if (!target.has(row, column)) continue;
    ptx::store_global(reinterpret_cast<uint4*>(target.at(row, column)),
                      tile.live ? staging.read_chunk(row, column) : uint4{});
  }
}

struct RoundingParams {
  const float* source;
  void* target;
  int64_t chunks;
};

// Rounds the fp32 sums of dK or dV, a chunk a thread.
template <class Element>
__global__ void __launch_bounds__(kPassThreads)
    rounding_kernel(const __grid_constant__ RoundingParams params) {
  const int64_t chunk = int64_t{ptx::block_index()} * kPassThreads + ptx::thread_index();
  if (chunk >= params.chunks) return;
  const float4* const source = reinterpret_cast<const float4*>(params.source) + 2 * chunk;
  const float4 low = ptx::load_global(source), high = ptx::load_global(source + 1);
  ptx::store_global(static_cast<uint4*>(params.target) + chunk,
                    uint4{ptx::pack<Element>(low.x, low.y), ptx::pack<Element>(low.z, low.w),
                          ptx::pack<Element>(high.x, high.y), ptx::pack<Element>(high.z, high.w)});
}

}  // namespace jax_attn::sm90
