// dQ in the kernel that holds keys: the warps exchange dS, and add its products with K to memory.
#pragma once

#include <cstdint>

#include "core/slots.h"
#include "cuda/sm80/block.h"

namespace jax_attn::sm80 {

// How the warps share out a step's dQ: 32 channels or fewer each, and as many rows as that leaves.
template <class Tiles>
struct QueryShare {
  static constexpr int kWarps = Tiles::kRowWarps;
  static constexpr int kChannels =
      lesser(32, Tiles::kHeadSize* Tiles::kStreamed / warp::kRows / kWarps);
  static constexpr int kChannelWarps = Tiles::kHeadSize / kChannels;
  static constexpr int kFragments = Tiles::kStreamed / warp::kRows / (kWarps / kChannelWarps);
  using Sums = warp::Accumulator<kChannels>;

  JAX_ATTN_DEVICE static uint32_t own_warp() { return ptx::held_thread_index() / warp::kThreads; }
  JAX_ATTN_DEVICE static int first_query() {
    return own_warp() / kChannelWarps * kFragments * warp::kRows;
  }
  JAX_ATTN_DEVICE static int first_channel() { return own_warp() % kChannelWarps * kChannels; }
};

// dQ in fp32, a tile for each slot of queries that can be live. A tile is in the order of the
// registers that hold it, so that every addition is fully coalesced.
template <class Tiles>
struct QuerySums {
  static constexpr int kTileFloats = Tiles::kStreamed * Tiles::kHeadSize;

  float* data;
  int slots;

  // The thread's `index`-th value is at offset(index) from here.
  JAX_ATTN_DEVICE float* own(const Problem& problem, const Sequence& sequence, int sequence_index,
                             int head) const {
    const int first_slot = TileSlots{problem, Side::kQueries, Tiles::kStreamed}.first_of(
        sequence.queries.begin, sequence_index);
    const int64_t tile =
        (int64_t{sequence.batch} * problem.query_heads + head) * slots + first_slot;
    return data + tile * kTileFloats + ptx::held_thread_index() * ptx::kReductionWidth;
  }

  JAX_ATTN_DEVICE static int offset(int index) {
    constexpr int kWidth = ptx::kReductionWidth;
    return index / kWidth * kWidth * Tiles::kThreads + index % kWidth;
  }

  // From a sequence's first tile to the one that begins at this query.
  JAX_ATTN_DEVICE static int64_t tile_offset(int first_query) {
    return int64_t{uint32_t(first_query + Tiles::kStreamed - 1) / Tiles::kStreamed} * kTileFloats;
  }
};

// A step's dS, with keys for rows.
template <class Tiles>
class ScoreGradientTile {
  using Element = typename Tiles::Element;
  using Share = QueryShare<Tiles>;
  static constexpr int kChunkElements = warp::kChunkElements<Element>;

 public:
  // One store for each run of a thread's columns.
  JAX_ATTN_DEVICE void write(const warp::Operand<Element, Tiles::kStreamed>& d_scores,
                             int first_key) {
    constexpr int kRun = Tiles::Scores::kRun, kWords = kRun / 2;
    const uint32_t lane = held_lane(), first = lane % warp::kQuadLanes * kRun;
    const auto own = tile_.cursor(first_key + lane / warp::kQuadLanes, first / kChunkElements);
#pragma unroll
    for (int i = 0; i < warp::kThreadRows * Tiles::Scores::kThreadColumns / kRun; ++i) {
      const int row = i % warp::kThreadRows, column = i / warp::kThreadRows * kRun;
      uint32_t words[kWords];
#pragma unroll
      for (int word = 0; word < kWords; ++word) words[word] = d_scores.pair(row, column + 2 * word);
      const uint32_t chunk = own.at(8 * row, Tiles::Scores::column_offset(column) / kChunkElements);
      ptx::store_shared_words(chunk + first % kChunkElements * sizeof(Element), words);
    }
  }

  // Once every warp has written: adds this warp's share of dS' * keys to a tile of QuerySums.
  template <class Keys>
  JAX_ATTN_DEVICE void add_product(const Keys& keys, float* own_sums) const {
    typename Share::Sums sums[Share::kFragments];
    clear(sums);
    const uint32_t lane = held_lane();
    const auto left = tile_.cursor(lane / 16 * 8 + lane % 8,
                                   Share::first_query() / kChunkElements + lane / 8 % 2);
#pragma unroll
    for (int depth = 0; depth < Tiles::kHeld; depth += warp::kRows) {
      Factor<typename Tiles::Math> a[Share::kFragments];
#pragma unroll
      for (int i = 0; i < Share::kFragments; ++i)
        ptx::load_matrices_transposed(a[i].high, left.at(depth, 2 * i));
      add_paired_rows(sums, a, keys, Share::first_channel() / kChunkElements, depth);
    }
#pragma unroll
    for (int i = 0; i < Share::kFragments * Share::Sums::kSize; i += ptx::kReductionWidth) {
      ptx::reduce_add_widest(own_sums + QuerySums<Tiles>::offset(i),
                             sums[i / Share::Sums::kSize].values + i % Share::Sums::kSize);
    }
  }

 private:
  SharedTile<Element, Tiles::kHeld, Tiles::kStreamed> tile_;
};

template <class Tiles>
struct FinishParams {
  Problem problem;
  QuerySums<Tiles> sums;
  void* d_query;
  int slots;  // of queries, live or not
};

// Scales and rounds one tile of the sums. Neighbouring blocks take neighbouring heads.
template <class Tiles>
__global__ void __launch_bounds__(Tiles::kThreads)
    finish_query_gradient_kernel(const __grid_constant__ FinishParams<Tiles> params) {
  using Share = QueryShare<Tiles>;
  const Problem& problem = params.problem;
  const int head = ptx::block_index() % problem.query_heads;
  const int slot = ptx::block_index() / problem.query_heads % params.slots;
  const int batch = ptx::block_index() / problem.query_heads / params.slots;
  const HeldTile tile = TileSlots{problem, Side::kQueries, Tiles::kStreamed}.tile_in(batch, slot);

  typename Share::Sums sums[Share::kFragments];
  clear(sums);
  if (tile.rows.begin < tile.sequence.live(Side::kQueries)) {
    const float* const own = params.sums.own(problem, tile.sequence, tile.place.sequence, head) +
                             params.sums.tile_offset(tile.rows.begin);
#pragma unroll
    for (int i = 0; i < Share::kFragments * Share::Sums::kSize; i += ptx::kReductionWidth) {
      uint32_t words[ptx::kReductionWidth];
      ptx::load_global_words(words, own + params.sums.offset(i));
#pragma unroll
      for (int j = 0; j < ptx::kReductionWidth; ++j) {
        sums[i / Share::Sums::kSize].values[i % Share::Sums::kSize + j] =
            ptx::float_from(words[j]) * problem.query_gradient_scale();
      }
    }
  }
  const auto target = warp::GlobalRows<typename Tiles::Element>::of(
      params.d_query, problem.query_layout(), batch, head, tile.sequence.queries);
#pragma unroll
  for (int i = 0; i < Share::kFragments; ++i) {
    warp::store(target.from(tile.rows.begin + Share::first_query() + i * warp::kRows,
                            Share::first_channel()),
                sums[i]);
  }
}

}  // namespace jax_attn::sm80
