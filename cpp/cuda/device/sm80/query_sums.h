// dQ in the kernel that holds keys: the warps exchange dS, and add its products with K to memory.
#pragma once

#include <cstdint>

#include "core/slots.h"
#include "cuda/device/scores/centring.h"
#include "cuda/device/sm80/block.h"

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

// dQ in fp32, by fragments of 16 queries. Each is in the order of the registers that hold it, so
// that every addition is fully coalesced.
template <class Tiles>
struct QuerySums : QuerySumArray {
  static constexpr int kFragmentFloats = warp::kRows * Tiles::kHeadSize;

  // This thread's first value in the first fragment of a sequence.
  JAX_ATTN_DEVICE float* own(const Problem& problem, const Sequence& sequence, int sequence_index,
                             int head) const {
    const int64_t first = fragments.first_of_queries(problem, sequence, sequence_index, head);
    return data + first * kFragmentFloats + QueryShare<Tiles>::first_channel() * warp::kRows +
           held_lane() * ptx::kReductionWidth;
  }

  // Calls `visit(address, values)` for each of the thread's vectors in the fragment that begins at
  // this query, unless that lies before the sequence.
  template <class Sums, class Visit>
  JAX_ATTN_DEVICE static void for_each_vector(float* own, int first_query, Sums& sums,
                                              Visit visit) {
    const int64_t fragment = Fragments::from(first_query);
    if (fragment < 0) return;
#pragma unroll
    for (int i = 0; i < Sums::kSize; i += ptx::kReductionWidth)
      visit(own + fragment * kFragmentFloats + i * warp::kThreads, sums.values + i);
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

  // Once every warp has written: adds this warp's share of dS' * keys to QuerySums, and the sums of
  // the rows of dS' to the sequence's `row_sums`, if there are any.
  template <class Keys>
  JAX_ATTN_DEVICE void add_product(const Keys& keys, int first_query, float* own_sums,
                                   float* row_sums) const {
    typename Share::Sums sums[Share::kFragments];
    float totals[Share::kFragments][4] = {};
    const uint32_t ones = ptx::pack<Element>(1.0f, 1.0f);
    const bool sums_rows = row_sums && ptx::uniform(Share::first_channel()) == 0;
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
#pragma unroll
      for (int i = 0; i < Share::kFragments; ++i) {
        if (sums_rows) ptx::mma<Element>(totals[i], a[i].high, ones, ones);
      }
    }
#pragma unroll
    for (int i = 0; i < Share::kFragments; ++i) {
      const int first = first_query + Share::first_query() + i * warp::kRows;
      QuerySums<Tiles>::for_each_vector(
          own_sums, first, sums[i],
          [](float* address, const float* values) { ptx::reduce_add_widest(address, values); });
      if (sums_rows) warp::add_row_totals(row_sums, first, totals[i]);
    }
  }

 private:
  SharedTile<Element, Tiles::kHeld, Tiles::kStreamed> tile_;
};

// Corrects, scales and rounds one tile of the sums. Neighbouring blocks take neighbouring heads.
template <class Tiles>
JAX_ATTN_DEVICE void run_kernel(FinishQueryGradient<Tiles>, const FinishParams& params) {
  using Share = QueryShare<Tiles>;
  const Problem& problem = params.problem;
  const int head = ptx::block_index() % problem.query_heads;
  const int slot = ptx::block_index() / problem.query_heads % params.slots;
  const int batch = ptx::block_index() / problem.query_heads / params.slots;
  const HeldTile tile = TileSlots{problem, Side::kQueries, Tiles::kStreamed}.tile_in(batch, slot);

  const BackwardBuffers& buffers = params.buffers;
  const int first_query = tile.rows.begin + Share::first_query();

  typename Share::Sums sums[Share::kFragments];
  clear(sums);
  if (tile.rows.begin < tile.sequence.live(Side::kQueries)) {
    float* const own =
        QuerySums<Tiles>{params.sums}.own(problem, tile.sequence, tile.place.sequence, head);
#pragma unroll
    for (int i = 0; i < Share::kFragments; ++i) {
      QuerySums<Tiles>::for_each_vector(own, first_query + i * warp::kRows, sums[i],
                                        [](const float* address, float* values) {
                                          uint32_t words[ptx::kReductionWidth];
                                          ptx::load_global_words(words, address);
#pragma unroll
                                          for (int j = 0; j < ptx::kReductionWidth; ++j)
                                            values[j] = ptx::float_from(words[j]);
                                        });
    }
  }
  using Element = typename Tiles::Element;
  const auto target = warp::GlobalRows<Element>::of(buffers.d_query, problem.query_layout(), batch,
                                                    head, tile.sequence.queries);
#pragma unroll
  for (int i = 0; i < Share::kFragments; ++i) {
    const int first = first_query + i * warp::kRows;
    warp::subtract_centres<Element>(sums[i], problem, buffers, tile.sequence, head, first,
                                    Share::first_channel(),
                                    [](const CentredRow& row, int) { return row.excess(); });
    sums[i].scale(buffers.query_gradient_factor(problem, batch));
    warp::store(target.from(first, Share::first_channel()), sums[i]);
  }
}

}  // namespace jax_attn::sm80
