// The backward pass with a bias that the batch shares, its gradient included.
//
// The two consumers hold the same 128 keys of two entries, and read one staged tile of the bias.
// Each takes its keys in two halves, and needs nothing of the other for dQ, dK and dV. Their dS is
// in shared memory anyway. So a step later its sum is added to the bias's gradient, and nothing is
// computed twice.
#pragma once

#include <cstdint>

#include "cuda/device/ptx/mma.h"
#include "cuda/device/scores/softmax_gradient.h"
#include "cuda/device/sm90/matmul.h"
#include "cuda/device/sm90/shared_bias/producer.h"
#include "cuda/device/sm90/specialised_block.h"

namespace jax_attn::sm90 {

template <class Tiles>
class SharedBiasConsumer {
  using Element = BFloat16;
  using Task = GroupTask<Tiles::kEntries>;
  using Scores = Accumulator<Tiles::kStreamed>;
  using RoundedScores = Operand<Element, Tiles::kStreamed>;
  using Gradient = Accumulator<Tiles::kHeadSize>;
  using QuerySums = Accumulator<Tiles::kStreamed>;  // dQ, transposed

 public:
  using Storage = SharedBiasStorage<Tiles>;

  JAX_ATTN_DEVICE SharedBiasConsumer(const SharedBiasParams<Tiles>& params, Storage& shared,
                                     int consumer)
      : params_(params), problem_(params.problem), shared_(shared), consumer_(consumer) {}

  JAX_ATTN_DEVICE void run() {
    for (uint32_t item = 0; shared_.queue.has(item); ++item) {
      const Task& task = shared_.queue[item];
#pragma unroll
      for (int half = 0; half < kHalves; ++half) d_key_[half].clear(), d_value_[half].clear();
      shared_.key_pipeline.wait(item);
      if (ptx::uniform(own(task).steps) > 0) main_loop(task);
      shared_.key_pipeline.release(item);
      if (is_live(task)) store_gradients(own(task));
      shared_.queue.pop(item);
    }
  }

 private:
  static constexpr int kHalves = Storage::kHalves;
  static_assert(kHalves == Tiles::kEntries, "a consumer adds one half of the bias's gradient");

  struct Place {
    int head;
    int first_query;
  };

  // S and dP of one half of the keys.
  struct Products {
    Scores scores;
    Scores d_scores;
  };

  JAX_ATTN_DEVICE const gpu::Task& own(const Task& task) const { return task.entries[consumer_]; }
  JAX_ATTN_DEVICE bool is_live(const Task& task) const {
    return consumer_ < ptx::uniform(task.live_entries);
  }

  JAX_ATTN_DEVICE void main_loop(const Task& task) {
    const Interval unmasked = unmasked_queries(own(task));
    Place previous{};
    for_each_step<Tiles>(params_.work, own(task), [&](int head, int query, bool is_first) {
      const Place place{ptx::uniform(head), ptx::uniform(query)};
      step_ = ptx::uniform(step_);
      shared_.query_pipeline.wait(step_);
      Products lower;
      start_half<0>(lower);
      finish_half<0>(own(task), unmasked, place, lower);
      start_gradients<0>();
      const auto add_previous = [&] {
        if (!ptx::uniform(is_first)) add_bias_gradient(task, previous, step_ - 1);
      };
      if constexpr (Tiles::kHeadSize == 32) {
        finish_step_overlapped(task, unmasked, place, add_previous);
      } else {
        finish_step_in_series(task, unmasked, place, add_previous);
      }
      previous = place;
    });
    shared_.exchange.await(step_ - 1);
    add_bias_gradient(task, previous, step_ - 1);
  }

  // The upper half of the keys, dQ, and the previous step's gradient of the bias. Products run
  // beside both kinds of additions.
  template <class AddPrevious>
  JAX_ATTN_DEVICE void finish_step_overlapped(const Task& task, Interval unmasked, Place place,
                                              AddPrevious add_previous) {
    Products upper;
    start_half<1>(upper);
    add_previous();
    finish_half<1>(own(task), unmasked, place, upper);
    QuerySums d_query;
    start_query_gradient(d_query);
    start_gradients<1>();
    finish_products<2>(d_query);
    shared_.exchange.announce(step_);
    add_query_gradient(task, place, d_query);
    finish_gradients();
  }

  // The same where dK and dV leave no registers for that.
  template <class AddPrevious>
  JAX_ATTN_DEVICE void finish_step_in_series(const Task& task, Interval unmasked, Place place,
                                             AddPrevious add_previous) {
    add_previous();
    Products upper;
    start_half<1>(upper);
    finish_half<1>(own(task), unmasked, place, upper);
    start_gradients<1>();
    QuerySums d_query;
    start_query_gradient(d_query);
    finish_products<0>(d_query);
    shared_.exchange.announce(step_);
    finish_gradients();
    add_query_gradient(task, place, d_query);
  }

  JAX_ATTN_DEVICE Interval unmasked_queries(const gpu::Task& task) const {
    const Interval keys = Interval::of_size(task.first_row, Tiles::kHeld);
    const Interval seen =
        problem_.mask ? Interval{} : task.sequence.with_rows(Side::kKeys).seen_by_all(keys);
    return {ptx::uniform(seen.begin), ptx::uniform(seen.end)};
  }

  JAX_ATTN_DEVICE const auto& queries() const {
    return shared_.queries[shared_.query_pipeline.stage(step_)][consumer_];
  }

  template <int kHalf>
  JAX_ATTN_DEVICE void start_half(Products& products) {
    const auto& keys = shared_.keys[consumer_];
    finish_products<0>();  // which frees the registers of the last P and dS
    start_product<Into::kOverwrite, Tiles::kHeadSize>(
        products.scores, keys.for_scores.rows(kHalf * kWarpgroupRows).unhoisted(),
        queries().for_scores.rows());
    start_product<Into::kOverwrite, Tiles::kHeadSize>(
        products.d_scores, keys.for_weights.rows(kHalf * kWarpgroupRows).unhoisted(),
        queries().for_weights.rows());
  }

  // Leaves P and dS in registers, and dS in shared memory too.
  template <int kHalf>
  JAX_ATTN_DEVICE void finish_half(const gpu::Task& task, Interval unmasked, Place place,
                                   Products& products) {
    constexpr int kFirstRow = kHalf * kWarpgroupRows;
    auto& [scores, d_scores] = products;
    const warp::ScoreTile<Scores, Side::kKeys> tile{problem_, task.sequence, place.head,
                                                    task.first_row + kFirstRow + warp_first_row(),
                                                    place.first_query};
    const bool needs_mask =
        !unmasked.contains(Interval::of_size(place.first_query, Tiles::kStreamed));
    const uint32_t bias = step_ * kHalves + kHalf;
    shared_.bias_pipeline.wait(bias);
    finish_products<0>(scores, d_scores);
    differentiate_softmax(task, tile, shared_.bias[shared_.bias_pipeline.stage(bias)], scores,
                          d_scores);
    shared_.bias_pipeline.release(bias);
    if (needs_mask) warp::hide_gradient(visible_in(tile), scores, d_scores);

    weights_.round_from(scores), d_scores_.round_from(d_scores);
    if (kHalf == 0 && step_ > 0) shared_.exchange.await(step_ - 1);
    store_transposed(d_scores_, shared_.d_scores[Exchange::buffer(step_)][consumer_], 0, kFirstRow);
  }

  template <int kHalf>
  JAX_ATTN_DEVICE void start_gradients() {
    start_product<Into::kAccumulate, Tiles::kStreamed>(d_value_[kHalf], weights_,
                                                       queries().for_weights.columns());
    start_product<Into::kAccumulate, Tiles::kStreamed>(d_key_[kHalf], d_scores_,
                                                       queries().for_scores.columns());
  }

  // A mask here only pads the keys, so it has one bit for each of a thread's rows.
  JAX_ATTN_DEVICE warp::ElementBits visible_in(
      const warp::ScoreTile<Scores, Side::kKeys>& tile) const {
    warp::ElementBits bits = tile.in_band();
    if (!problem_.mask) return bits;
    const BitMask::Row mask = problem_.mask.first_row(tile.sequence.batch, tile.head);
#pragma unroll
    for (int row = 0; row < warp::kThreadRows; ++row) bits.rows[row] *= mask.at(tile.live_row(row));
    return bits;
  }

  template <class BiasTile>
  JAX_ATTN_DEVICE void differentiate_softmax(const gpu::Task& task,
                                             const warp::ScoreTile<Scores, Side::kKeys>& tile,
                                             const BiasTile& bias, Scores& scores,
                                             Scores& d_weights) const {
    using Statistics = typename Storage::Statistics;
    using PerColumn = warp::PerColumn<Statistics::kArrays>;
    const auto& arrays =
        shared_.statistics[shared_.query_pipeline.stage(step_)][consumer_][0].values;
    const auto add_bias = [&](Scores& own, float factor) {
      RoundedScores terms;
      load_transposed(terms, bias);
      warp::add_bias(own, terms, factor);
      const auto references = PerColumn{arrays[Statistics::kWord]}.template load<Scores>();
      own.for_each([&](float& logit, int row, int column) { logit -= references.at(row, column); });
    };
    const warp::QueryStatistics<PerColumn> statistics{{arrays[Statistics::kNormaliser]},
                                                      {arrays[Statistics::kDelta]}};
    warp::softmax_gradient<Biased, Scores>(problem_, params_.buffers, task.scale, 1.0f, {},
                                           statistics,
                                           warp::hook_tile<Biased>(
                                               problem_, [&] { return tile; }, add_bias))
        .differentiate(scores, d_weights);
  }

  // Once all four warps have stored their dS.
  JAX_ATTN_DEVICE void start_query_gradient(QuerySums& d_query) const {
    ptx::fence_async_proxy();
    ptx::named_barrier_sync(1 + consumer_, kWarpgroupThreads);
    start_product<Into::kOverwrite, Tiles::kHeld>(
        d_query, shared_.keys[consumer_].for_scores.columns().unhoisted(),
        shared_.d_scores[Exchange::buffer(step_)][consumer_].rows());
  }

  // Of a head of 32, only two warps have any channels.
  JAX_ATTN_DEVICE void add_query_gradient(const Task& task, Place place,
                                          const QuerySums& d_query) const {
    if (!is_live(task) || warp_first_row() >= Tiles::kHeadSize) return;
    const int first_pair = params_.scratch.first_pair(problem_, own(task).sequence, 0, place.head);
    add_query_sums(params_.scratch, d_query, first_pair, place.first_query, 0, 0,
                   place.first_query < 0);
  }

  JAX_ATTN_DEVICE void finish_gradients() {
    finish_products<0>(d_key_[0], d_key_[1], d_value_[0], d_value_[1]);
    shared_.query_pipeline.release(step_++);
  }

  // A warp takes 16 queries by this consumer's half of the keys, in patches of 8 by 32. The tensor
  // cores widen and add the entries' dS, by a product with a matrix that also gives each thread
  // four keys in a row. A product with ones gives the sums of its rows, for core/centring.h.
  //
  // Neighbouring rows of the left side are the two halves of one query's keys, so that each
  // addition covers whole cache lines.
  JAX_ATTN_DEVICE void add_bias_gradient(const Task& task, Place place, uint32_t step) const {
    constexpr int kPatchQueries = 8, kPatchKeys = 32;
    const auto query_of = [](int row) { return row / 8 * 2 + row % 8 / 4 * 4 + row % 4 / 2; };
    const auto key_of = [](int row) { return row % 2 * (kPatchKeys / 2); };
    const int picked = warp::quad() / 2 * 4 + warp::quad() % 2 - 2 * warp::lane_in_quad();
    const auto picks = [&](int key) {
      return ptx::pack<Element>(picked + key == 0, picked + key == 1);
    };
    const uint32_t ones = ptx::pack<Element>(1.0f, 1.0f);

    const int lane = warp::lane(), first_column = consumer_ * kWarpgroupRows;
    const int read_row = warp_first_row() + query_of(lane % 16);
    const int read_column = first_column + key_of(lane) + lane / 16 * kChunkColumns;
    const int query = place.first_query + warp_first_row() + query_of(warp::quad());
    const int key =
        own(task).first_row + first_column + key_of(warp::quad()) + 4 * warp::lane_in_quad();
    const Broadcast& shape = problem_.bias.shape;
    float* const corner = static_cast<float*>(params_.buffers.d_bias.data) +
                          shape.plane_offset(own(task).sequence.batch, place.head) +
                          int64_t{query} * shape.columns + key;
    const int entries = ptx::uniform(task.live_entries);
    float row_sums[warp::kRows / kPatchQueries];
#pragma unroll
    for (int first = 0; first < warp::kRows; first += kPatchQueries) {
      float totals[Tiles::kEntries][4] = {};
#pragma unroll
      for (int column = 0; column < kWarpgroupRows; column += kPatchKeys) {
        float low[4] = {}, high[4] = {};
#pragma unroll
        for (int i = 0; i < Tiles::kEntries; ++i) {
          if (i > 0 && i >= entries) break;
          uint32_t terms[4];
          ptx::load_matrices(terms, shared_.d_scores[Exchange::buffer(step)][i].chunk_address(
                                        read_row + first, read_column + column));
          ptx::mma<Element>(low, terms, picks(0), picks(-8));
          ptx::mma<Element>(high, terms, picks(2), picks(-6));
          ptx::mma<Element>(totals[i], terms, ones, ones);
        }
#pragma unroll
        for (int row = 0; row < warp::kThreadRows; ++row) {
          const int down = first + query_of(8 * row);
          if (query + down < 0 || key + column < 0) continue;
          ptx::reduce_add(reinterpret_cast<float4*>(corner + down * shape.columns + column),
                          {low[2 * row], low[2 * row + 1], high[2 * row], high[2 * row + 1]});
        }
      }
      row_sums[first / kPatchQueries] = own_row_sum(totals);
    }

    // Two quads have the same sums, and each adds those of one patch.
    const int entry = warp::lane_in_quad() / 2, patch = warp::quad() % 2;
    const int own_query = query + patch * kPatchQueries + lane % 2 * query_of(8);
    if (float* const sums = params_.buffers.centring.row_sums;
        sums && entry < entries && own_query >= 0) {
      ptx::reduce_add(
          sums + problem_.row_offset(task.entries[entry].sequence, place.head) + own_query,
          patch == 0 ? row_sums[0] : row_sums[1]);
    }
  }

  // Each lane of a quad takes one of the two rows of one entry. The next quad has its other half.
  JAX_ATTN_DEVICE static float own_row_sum(const float (&totals)[Tiles::kEntries][4]) {
    const auto of_row = [](const float (&own)[4]) {
      return warp::lane() % 2 == 0 ? own[0] : own[2];
    };
    const float half = warp::lane_in_quad() < 2 ? of_row(totals[0]) : of_row(totals[1]);
    return half + ptx::shuffle_xor(half, warp::kQuadLanes);
  }

  JAX_ATTN_DEVICE void store_gradients(const gpu::Task& task) {
    const auto store_rows = [&](void* data, Layout layout, int half, const Gradient& sums) {
      store(warp::GlobalRows<Element>::of(data, layout, task.sequence.batch,
                                          problem_.key_head(task.head), task.sequence.keys)
                .from(task.first_row + half * kWarpgroupRows + warp_first_row()),
            sums);
    };
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      d_key_[half].scale(task.scale);
      store_rows(params_.buffers.d_key, problem_.key_layout(), half, d_key_[half]);
      store_rows(params_.buffers.d_value, problem_.value_layout(), half, d_value_[half]);
    }
  }

  const SharedBiasParams<Tiles>& params_;
  const Problem& problem_;
  Storage& shared_;
  const int consumer_;
  uint32_t step_ = 0;
  RoundedScores weights_;  // of the last half, whose products may still be running
  RoundedScores d_scores_;
  Gradient d_key_[kHalves];
  Gradient d_value_[kHalves];
};

template <class Tiles>
JAX_ATTN_DEVICE void run_kernel(SharedBiasBackward<Tiles>, const SharedBiasParams<Tiles>& params) {
  run_specialised_block<SharedBiasRoles, SharedBiasProducer<Tiles>, SharedBiasConsumer<Tiles>>(
      params);
}

}  // namespace jax_attn::sm90
