// The memory-bound kernels before and after the main backward kernel.
#pragma once

#include <cstdint>

#include "core/softmax.h"
#include "cuda/sm90/backward_shape.h"
#include "cuda/sm90/global_rows.h"

namespace jax_attn::sm90 {

// A block of these kernels has the consumers' threads, so that it can read their registers' order.
inline constexpr int kPassThreads = BackwardRoles::kConsumers * kWarpgroupThreads;

template <class Tiles>
struct PassParams {
  Problem problem;
  BackwardBuffers buffers;
  BackwardScratch<Tiles> scratch;
  int tiles;  // of queries, in one head
};

// One query tile of one head. Neighbouring blocks take neighbouring heads, as memory has them.
template <class Tiles>
struct PassTile {
  int batch;
  int head;
  int first_query;
  bool live;
  int64_t index;

  JAX_ATTN_DEVICE explicit PassTile(const PassParams<Tiles>& params) {
    const Problem& problem = params.problem;
    const int tile = ptx::block_index() / problem.query_heads % params.tiles;
    head = ptx::block_index() % problem.query_heads;
    batch = ptx::block_index() / problem.query_heads / params.tiles;
    const Tiling tiling{problem.visibility(batch).rows, Tiles::kQueryTile};
    first_query = tiling.start(tile);
    live = tile < tiling.count();
    index = params.scratch.tile_index(problem, batch, head, tile);
  }
};

template <class Element>
JAX_ATTN_DEVICE float dot(uint4 a, uint4 b) {
  const uint32_t left[] = {a.x, a.y, a.z, a.w};
  const uint32_t right[] = {b.x, b.y, b.z, b.w};
  float sum = 0.0f;
#pragma unroll
  for (int i = 0; i < kChunkColumns; ++i) {
    const int shift = i % 2 * 16;
    sum = ptx::fma(ptx::widen<Element>(left[i / 2] >> shift),
                   ptx::widen<Element>(right[i / 2] >> shift), sum);
  }
  return sum;
}

template <class Element>
JAX_ATTN_DEVICE uint4 load_chunk(const void* array, int64_t offset) {
  const Element* const first = static_cast<const Element*>(array) + offset;
  return ptx::load_global(reinterpret_cast<const uint4*>(first));
}

// Gathers each query's statistics, and clears the sums of dQ and the count of claimed work.
template <class Element, class Tiles>
__global__ void __launch_bounds__(kPassThreads)
    backward_prologue_kernel(const __grid_constant__ PassParams<Tiles> params) {
  constexpr int kRowLanes = Tiles::kHeadSize / kChunkColumns;
  constexpr int kRowsAtOnce = kPassThreads / kRowLanes;
  constexpr int kRounds = Tiles::kQueryTile / kRowsAtOnce;
  static_assert(kRounds * kRowsAtOnce == Tiles::kQueryTile, "whole warps take whole rows");
  static_assert(kRounds <= kRowLanes, "a row's lanes write one round's result each");

  const Problem& problem = params.problem;
  const BackwardBuffers& buffers = params.buffers;
  const int thread = ptx::thread_index();
  if (ptx::block_index() == 0 && thread == 0) ptx::store_global(params.scratch.claimed, 0);
  const PassTile<Tiles> tile(params);
  if (!tile.live) return;

  const int lane = thread % kRowLanes;
  const int column = lane * kChunkColumns;
  uint4 out[kRounds] = {}, d_out[kRounds] = {};
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int query = tile.first_query + round * kRowsAtOnce + thread / kRowLanes;
    if (query < 0 || column >= problem.value_head_size) continue;
    const int64_t offset = problem.out_layout().offset(tile.batch, query, tile.head) + column;
    out[round] = load_chunk<Element>(buffers.out, offset);
    d_out[round] = load_chunk<Element>(buffers.d_out, offset);
  }

  const int own_row = lane * kRowsAtOnce + thread / kRowLanes;
  float lse = -kInfinity, d_lse = 0.0f;
  if (lane < kRounds && tile.first_query + own_row >= 0) {
    const int64_t offset = problem.lse_offset(tile.batch, tile.head, tile.first_query + own_row);
    lse = ptx::load_global(buffers.lse + offset);
    if (buffers.d_lse) d_lse = ptx::load_global(buffers.d_lse + offset);
  }

  auto* const sums = reinterpret_cast<float4*>(params.scratch.query_gradient + tile.index);
#pragma unroll
  for (int i = 0; i < int{sizeof(QueryGradientTile<Tiles>) / sizeof(float4)}; i += kPassThreads) {
    ptx::store_global(sums + i + thread, float4{});
  }

  float own_dot = 0.0f;
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    float sum = dot<Element>(out[round], d_out[round]);
#pragma unroll
    for (int distance = kRowLanes / 2; distance > 0; distance /= 2) {
      sum += ptx::shuffle_xor(sum, distance);
    }
    if (lane == round) own_dot = sum;
  }
  if (lane < kRounds) {
    RowStatistics<Tiles::kQueryTile>& statistics = params.scratch.statistics[tile.index];
    ptx::store_global(&statistics.log2_normaliser[own_row], log2_normaliser(lse));
    // The cotangent of an empty row's -inf may well be NaN, and must not spread.
    ptx::store_global(&statistics.delta[own_row], lse == -kInfinity ? 0.0f : own_dot - d_lse);
  }
}

template <class Element, class Tiles>
using QueryGradientStaging = SharedTile<Element, Tiles::kQueryTile, Tiles::kHeadSize>;

// Scales and rounds the sums of dQ, and puts them from the registers' order into the array's.
template <class Element, class Tiles>
__global__ void __launch_bounds__(kPassThreads)
    query_gradient_kernel(const __grid_constant__ PassParams<Tiles> params) {
  using Shape = BackwardShape<Tiles>;
  const Problem& problem = params.problem;
  const PassTile<Tiles> tile(params);
  auto& staging = ptx::shared_storage<QueryGradientStaging<Element, Tiles>>();

  if (tile.live) {
    const int consumer = warpgroup_index();
    const auto& run = params.scratch.query_gradient[tile.index].runs[warp_index()];
#pragma unroll
    for (int part = 0; part < Shape::kParts; ++part) {
      typename Shape::QueryGradientPart sums;
#pragma unroll
      for (int i = 0; i < sums.kSize; i += 4) {
        const float4 vector = ptx::load_global(&run.vectors[part][i / 4][lane_index()]);
        sums.values[i] = vector.x, sums.values[i + 1] = vector.y;
        sums.values[i + 2] = vector.z, sums.values[i + 3] = vector.w;
      }
      sums.scale(problem.query_gradient_scale());
      RegisterOperand<Element, Shape::kPartQueries> rounded;
      rounded.round_from(sums);
      rounded.store_transposed(staging, Shape::part_first_query(consumer),
                               Shape::part_first_channel(consumer, part));
    }
    ptx::sync_block();
  }

  constexpr int kRowLanes = Tiles::kHeadSize / kChunkColumns;
  const GlobalRows<Element> target{static_cast<Element*>(params.buffers.d_query),
                                   problem.query_layout(), tile.batch, tile.head, tile.first_query};
  const int column = ptx::thread_index() % kRowLanes * kChunkColumns;
#pragma unroll
  for (int first = 0; first < Tiles::kQueryTile; first += kPassThreads / kRowLanes) {
    const int row = first + ptx::thread_index() / kRowLanes;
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
