// The end of a run of keys: its sums are merged with the earlier runs', or stored.
#pragma once

#include <cstdint>

#include "cuda/device/serving/schedule.h"
#include "cuda/device/warp/global_rows.h"
#include "cuda/device/warp/local_array.h"

namespace jax_attn::serving {

// Merges a row's results over runs of keys, one after the other. Unlike core's Merger it fixes
// every rounding, so that the main kernel and the merging one get the same bits from the same runs.
struct OrderedMerger {
  float reference = kInitialMaximum;
  float sum = 0.0f;

  struct Weights {
    float of_total;
    float of_run;

    JAX_ATTN_DEVICE float merge(float total, float run) const {
      return ptx::fma(run, of_run, total * of_total);
    }
  };

  JAX_ATTN_DEVICE Weights absorb(LogSum run) {
    const float raised = ptx::max(reference, run.reference);
    const float lead = ptx::add_unfused(ptx::add_unfused(run.reference, -raised), run.log_of_sum);
    const Weights weights{ptx::exp2(ptx::add_unfused(reference, -raised) * kLog2E),
                          ptx::exp2(lead * kLog2E)};
    reference = raised;
    sum = ptx::fma(sum, weights.of_total, weights.of_run);
    return weights;
  }

  // Returns what normalises the total, which is 0 if no run saw anything.
  JAX_ATTN_DEVICE float finish(LogSum& log_sum) const {
    log_sum = {reference, logf(sum)};
    return sum == 0.0f ? 0.0f : ptx::reciprocal(sum);
  }
};

// The total of a task's runs so far, and then its rows' mergers.
template <class Out>
using EarlierRuns = warp::LocalArray<Out::kSize + 2 * warp::kThreadRows>;

// Makes `out`, `factors` and `log_sums` those of all runs up to this one.
template <class Out>
JAX_ATTN_DEVICE void merge_runs(bool is_first, EarlierRuns<Out>& earlier, Out& out,
                                float (&factors)[warp::kThreadRows],
                                LogSum (&log_sums)[warp::kThreadRows]) {
  OrderedMerger::Weights weights[warp::kThreadRows];
  const float of_run[] = {factors[0], factors[1]};
#pragma unroll
  for (int i = 0; i < warp::kThreadRows; ++i) {
    float &reference = earlier[Out::kSize + 2 * i], &sum = earlier[Out::kSize + 2 * i + 1];
    OrderedMerger merger = is_first ? OrderedMerger{} : OrderedMerger{reference, sum};
    weights[i] = merger.absorb(log_sums[i]);
    reference = merger.reference, sum = merger.sum;
    factors[i] = merger.finish(log_sums[i]);
  }

  // A batch's loads cannot pass the stores before them. All at once would not fit the registers.
  constexpr int kBatch = Out::kSize <= 64 ? Out::kSize : 32;
  const EarlierRuns<Out>& stored = earlier;
#pragma unroll
  for (int first = 0; first < Out::kSize; first += kBatch) {
    float totals[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) totals[i] = is_first ? 0.0f : stored[first + i];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int row = (first + i) % warp::kThreadRows;
      float& value = out.at(row, (first + i) / warp::kThreadRows);
      value = earlier[first + i] = weights[row].merge(totals[i], value * of_run[row]);
    }
  }
}

// For the warp's rows, from `first_row` of the task.
template <class Element, class Softmax, class Out>
JAX_ATTN_DEVICE void finish_run(const Params& params, const Run& run, int first_row,
                                const Softmax& softmax, Out& out, EarlierRuns<Out>& earlier) {
  if (ptx::uniform(first_row >= run.rows.size())) return;
  const Problem& problem = params.problem;
  LogSum log_sums[warp::kThreadRows];
  float factors[] = {softmax.finish(0, log_sums[0]), softmax.finish(1, log_sums[1])};
  if (ptx::uniform(run.is_merged)) {
    merge_runs(ptx::uniform(run.is_first), earlier, out, factors, log_sums);
    if (!ptx::uniform(run.is_last())) return;
  }

  const bool is_part = ptx::uniform(run.is_part());
#pragma unroll
  for (int i = 0; i < warp::kThreadRows; ++i) {
    const int row = first_row + warp::fragment_row(i);
    const int channels = row < run.rows.size() ? problem.value_head_size : 0;
    const bool has_log_sum = channels > 0 && warp::lane_in_quad() == 0;
    if (is_part) {
      const int64_t place = run.first_partial_row + row * run.parts;
      if (has_log_sum) params.partials.log_sums[place] = log_sums[i];
      warp::store_row(params.partials.outs + place * channels, channels, out, i, factors[i]);
    } else {
      const ResultRow result = run.request.result(problem, run.key_head, run.rows.begin + row);
      const float factor = factors[i] * result.complete(problem, log_sums[i]);
      if (has_log_sum) result.store_log_sum(problem, params.buffers, log_sums[i]);
      warp::store_row(static_cast<Element*>(params.buffers.out) + result.out_offset(problem),
                      channels, out, i, factor);
    }
  }
}

}  // namespace jax_attn::serving
