// dQ where a block takes all tiles of a head's keys, from the last to the first.
//
// No other block adds to those sums, and each thread only ever meets its own. So the first step
// that visits a tile of queries stores them, later ones add, and the last reads them back and
// writes the result. Nothing is cleared, and there is no epilogue.
#pragma once

#include <climits>

#include "cuda/device/scores/centring.h"
#include "cuda/device/sm90/backward/params.h"
#include "cuda/device/sm90/backward/shape.h"
#include "cuda/device/warp/global_rows.h"

namespace jax_attn::sm90 {

// Here a Part has queries for rows, as the result does.
template <class Element, class Tiles>
class WholeHeadSums {
  using Part = QueryGradientPart<Tiles::kStreamed, Tiles::kHeadSize, 0>;
  using Sums = decltype(Part::sums);
  static constexpr int kThreads = BackwardRoles::kConsumers * kWarpgroupThreads;
  static constexpr int kVectors = Sums::kSize / 4, kVectorChannels = Sums::kColumns / kVectors;
  static_assert(kVectors * kThreads == kWholeHeadTileVectors);

 public:
  JAX_ATTN_DEVICE WholeHeadSums(const BackwardParams<Tiles>& params, const gpu::Task& task,
                                int consumer)
      : params_(params), task_(task), consumer_(consumer) {
    const Visibility keys = task.sequence.with_rows(Side::kKeys);
    const Interval before = keys.seen_by_any({task.first_row + Tiles::kHeld, keys.rows});
    const Interval after = keys.seen_by_any({0, task.first_row});
    first_summed_ = ptx::uniform(before.empty() ? INT_MAX : before.begin);
    first_finished_ = ptx::uniform(after.empty() ? INT_MIN : after.end);
  }

  // What the product for the tile from this query is to add to.
  JAX_ATTN_DEVICE void start(Sums& sums, int head, int first_query) const {
    sums.clear();
    if (!is_last(first_query) || is_first(first_query)) return;
    for_each_vector(head, first_query, [&](const float4* sum, int i) {
      const auto [x, y, z, w] = ptx::load_through_l2(sum);
      float* const values = sums.values + 4 * i;
      values[0] = x, values[1] = y, values[2] = z, values[3] = w;
    });
  }

  // After that product.
  JAX_ATTN_DEVICE void add(Sums& sums, int head, int first_query) const {
    const auto vector = [&](int i) {
      const float* const values = sums.values + 4 * i;
      return float4{values[0], values[1], values[2], values[3]};
    };
    if (is_last(first_query)) {
      finish(sums, head, first_query + Part::first_query(consumer_) + warp_first_row());
    } else if (is_first(first_query)) {
      for_each_vector(head, first_query,
                      [&](float4* sum, int i) { ptx::store_global(sum, vector(i)); });
    } else {
      for_each_vector(head, first_query,
                      [&](float4* sum, int i) { ptx::reduce_add(sum, vector(i)); });
    }
  }

 private:
  JAX_ATTN_DEVICE bool is_first(int first_query) const {
    return first_query + Tiles::kStreamed <= first_summed_;
  }
  JAX_ATTN_DEVICE bool is_last(int first_query) const { return first_query >= first_finished_; }

  // Calls `visit(address, index)` for those of this thread that lie within the head.
  template <class Visit>
  JAX_ATTN_DEVICE void for_each_vector(int head, int first_query, Visit visit) const {
    const int own_head = ptx::block_index() * params_.work.list.heads_per_item + head - task_.head;
    const int tile = own_head * ceil_div(params_.problem.queries, Tiles::kStreamed) +
                     uint32_t(first_query + Tiles::kStreamed - 1) / Tiles::kStreamed;
    float4* const own = params_.scratch.block_sums +
                        (tile * kWholeHeadTileVectors + ptx::thread_index() % kThreads);
    const int channels = params_.problem.head_size - Part::first_channel(consumer_);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if (Tiles::kHeadSize % kPanelColumns == 0 || i * kVectorChannels < channels)
        visit(own + i * kThreads, i);
    }
  }

  JAX_ATTN_DEVICE void finish(Sums& sums, int head, int first_query) const {
    const Problem& problem = params_.problem;
    const BackwardBuffers& buffers = params_.buffers;
    const Sequence& sequence = task_.sequence;
    const int first_channel = Part::first_channel(consumer_);

    // The keys were centred, so only a row whose dS should not sum to zero has a correction.
    if (buffers.d_lse || problem.sinks) [[unlikely]] {
      warp::subtract_centres<Element>(sums, problem, buffers, sequence, head, first_query,
                                      first_channel,
                                      [](const CentredRow& row, int) { return row.excess(); });
    }
    sums.scale(buffers.query_gradient_factor(problem, sequence.batch));
    store(warp::GlobalRows<Element>::of(buffers.d_query, problem.query_layout(), sequence.batch,
                                        head, sequence.queries)
              .from(first_query, first_channel),
          sums);
  }

  const BackwardParams<Tiles>& params_;
  const gpu::Task& task_;
  const int consumer_;
  int first_summed_;    // the first query that the keys before these, in the block's order, see
  int first_finished_;  // and the first that none after them does
};

}  // namespace jax_attn::sm90
