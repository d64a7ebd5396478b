// What an FP8 main loop does for a warp's rows, besides its products.
#pragma once

#include "cuda/device/fp8/config.h"
#include "cuda/device/fp8/softmax.h"
#include "cuda/device/scores/score_tile.h"
#include "cuda/device/warp/forward_result.h"

namespace jax_attn::fp8 {

// A finished softmax, as warp::ForwardResult and warp::store_part ask for it.
struct RowTotals {
  static constexpr bool kIsExact = false;

  float references[kThreadRows] = {kInitialMaximum, kInitialMaximum};
  float sums[kThreadRows] = {};

  JAX_ATTN_DEVICE float finish(int row, LogSum& log_sum) const {
    log_sum = {references[row], ptx::log2(sums[row]) * kLn2};
    return sums[row] == 0.0f ? 0.0f : ptx::reciprocal(sums[row]);
  }
};

template <class Element, int kHeadSize>
struct WarpRows {
  using Out = warp::Accumulator<kHeadSize>;

  const Call<kHeadSize>& call;
  const gpu::Task& task;
  int first_in_tile;

  JAX_ATTN_DEVICE int first_query() const { return task.first_row + first_in_tile; }

  JAX_ATTN_DEVICE RowTerms quantise(warp::Operand<Float8, kHeadSize>& operand) const {
    const auto queries = warp::input_rows<Element>(call.buffers.query, call.problem.query_layout(),
                                                   task.sequence, Side::kQueries, task.head);
    return quantise_queries(queries.from(first_query()), call.channels_of(task), task.scale,
                            operand);
  }

  JAX_ATTN_DEVICE warp::ScoreTile<Scores, Side::kQueries> tile(int first_key) const {
    return {call.problem, task.sequence, task.head, first_query(), first_key};
  }

  // What lies outside the band.
  JAX_ATTN_DEVICE void hide(Scores& scores, int first_key) const {
    warp::keep_only(scores, tile(first_key).in_band(), -kInfinity);
  }

  // Gives back the scales and the means. `out` then lacks only the division by the row's sum.
  JAX_ATTN_DEVICE RowTotals restore(const Softmax& softmax, const RowTerms& terms, Out& out) const {
    RowTotals totals;
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      totals.sums[row] = softmax.row_sum(row);
      totals.references[row] = softmax.reference(row) + terms.shifts[row];
    }
    using Pair = warp::Run<float, 2>;
    const Channels<kHeadSize>& channels = call.channels_of(task);
    out.for_each([&](float& value, int row, int column) {
      const int pair = Out::first_column() + Out::column_offset(column - column % 2);
      value = ptx::fma(value, Pair::at(channels.value_scales + pair)[column % 2],
                       totals.sums[row] * Pair::at(channels.value_means + pair)[column % 2]);
    });
    return totals;
  }

  JAX_ATTN_DEVICE void store(const RowTotals& totals, Out& out) const {
    if (ptx::uniform(task.is_part())) {
      return warp::store_part(call.problem, call.partials, task, first_in_tile, totals, out);
    }
    warp::ForwardResult<Element>(call.problem, call.buffers, task, first_query(), totals)
        .store_output(out);
  }
};

}  // namespace jax_attn::fp8
