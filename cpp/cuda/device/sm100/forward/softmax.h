// The warps of a forward block that turn scores into weights. A thread has a whole row.
#pragma once

#include <cfloat>

#include "cuda/device/sm100/forward/storage.h"
#include "cuda/device/sm100/fp8/query.h"
#include "cuda/device/sm100/score_row.h"
#include "cuda/device/warp/exp2.h"
#include "cuda/device/warp/online_softmax.h"

namespace jax_attn::sm100 {

template <class Tiles>
class ForwardSoftmax {
  using Element = typename Tiles::Element;
  static constexpr int kRuns = kTile / kRun;
  static constexpr int kRunWords = kRun * sizeof(typename Tiles::Operand) / sizeof(uint32_t);
  using Scores = float[kRuns][kRun];

 public:
  JAX_ATTN_DEVICE ForwardSoftmax(const ForwardParams<Tiles::kHead>& params,
                                 ForwardStorage<Tiles>& shared, int tile)
      : params_(params),
        shared_(shared),
        own_(shared.tiles[tile]),
        tensor_rows_(shared.tensor_memory + Tiles::scores_column(tile)) {}

  JAX_ATTN_DEVICE void run() {
    for (uint32_t item = 0; shared_.queue.has(item); ++item) {
      const gpu::Task& task = shared_.queue[item];
      reference_ = kInitialMaximum, sum_ = 0.0f, terms_ = {};
      if (task.steps > 0) attend(task);
      finish(task);
      shared_.queue.pop(item);
    }
  }

 private:
  JAX_ATTN_DEVICE static int row_in_item() { return ptx::thread_index(); }
  JAX_ATTN_DEVICE int query(const gpu::Task& task) const { return task.first_row + row_in_item(); }

  JAX_ATTN_DEVICE void attend(const gpu::Task& task) {
    terms_ = prepare_query(task);
    Interval unmasked = unmasked_keys(task);
    unmasked = {ptx::uniform(unmasked.begin), ptx::uniform(unmasked.end)};
    gpu::TileStream stream =
        params_.work.template stream<!Tiles::kInFloat8>(task, Tiles::shape(), task.head);
#pragma unroll 1
    for (int index = 0; index < task.steps; ++index) {
      const gpu::Step step = stream.take_last();
      const float factor = factor_at(task, step);
      const bool needs_mask =
          step.partial || !unmasked.contains(Interval::of_size(step.first, kTile));
      Scores scores;
      own_.scores_ready.wait(iteration_++);
      const float largest = load(scores, task, step, needs_mask);
      const float correction = follow(largest * factor);
      if (index > 0) send({correction, 0.0f});
      sum_ *= correction;
      if (!Tiles::kInFloat8 && correction != 1.0f)
        sum_ += warp::rounding_of_top_weight<Element>(largest, factor, reference_);
      sum_ += exponentiate(scores, factor);
    }
  }

  JAX_ATTN_DEVICE RowTerms prepare_query(const gpu::Task& task) const {
    if constexpr (Tiles::kInFloat8) {
      const auto queries =
          warp::input_rows<Element>(params_.buffers.query, params_.problem.query_layout(),
                                    task.sequence, Side::kQueries, task.head);
      const RowTerms terms = quantise_query(queries.from(query(task)), params_.channels_of(task),
                                            task.scale, shared_.queries[row_in_item() / kTile]);
      ptx::fence_async_proxy();
      tma::arrive_as_warp(own_.queries.full(0));
      return terms;
    } else {
      return {LogitScale::from(task.scale).magnitude * kLog2E, 0.0f};
    }
  }

  // A sign other than 1 is rare, and sends every tile the way of those with hidden scores.
  JAX_ATTN_DEVICE static float remaining_sign(const gpu::Task& task) {
    return Tiles::kInFloat8 ? 1.0f : LogitScale::from(task.scale).sign;
  }

  // By all of the warp's rows. Those before the first query are never stored, and do not count.
  JAX_ATTN_DEVICE Interval unmasked_keys(const gpu::Task& task) const {
    const Visibility& band = task.sequence.visibility;
    const Interval rows = Interval::of_size(query(task) - warp::lane(), warp::kThreads);
    return remaining_sign(task) == 1.0f ? band.seen_by_all(rows.intersect(band.live_rows()))
                                        : Interval{};
  }

  // Never zero, which would turn a hidden score into NaN.
  JAX_ATTN_DEVICE float factor_at(const gpu::Task& task, gpu::Step step) const {
    if constexpr (Tiles::kInFloat8) {
      const float key_scale =
          ptx::load_global(&params_.quantised_tile(task, step.first).label.key_scale);
      return ptx::fma(terms_.factor, key_scale, FLT_MIN);
    } else {
      return terms_.factor;
    }
  }

  // Returns the largest.
  JAX_ATTN_DEVICE float load(Scores& scores, const gpu::Task& task, gpu::Step step,
                             bool needs_mask) const {
    if (ptx::is_sm103() && !needs_mask) return tensor_rows_.load_with_maximum(scores);
    tensor_rows_.load(scores);
    if (needs_mask) hide(scores, task, step);
    float largest[kRuns];
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      largest[run] = ptx::max(scores[run][0], scores[run][1]);
#pragma unroll
      for (int i = 2; i < kRun; i += 2)
        largest[run] = ptx::max3(largest[run], scores[run][i], scores[run][i + 1]);
    }
    return ptx::max3(ptx::max(largest[0], largest[1]), largest[2], largest[3]);
  }

  JAX_ATTN_DEVICE void hide(Scores& scores, const gpu::Task& task, gpu::Step step) const {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (const float sign = remaining_sign(task); sign != 1.0f) {
#pragma unroll
        for (float& score : scores[run]) score *= sign;
      }
      replace_hidden(scores[run], -kInfinity, params_.problem, task.sequence, Side::kQueries,
                     query(task), {step.first + run * kRun, step.partial});
    }
  }

  // Returns the factor for all that was summed so far, which is exactly 1 in most steps.
  JAX_ATTN_DEVICE float follow(float maximum) {
    const float before = reference_;
    reference_ = maximum > before + Tiles::kSlack ? maximum : before;
    return ptx::exp2(before - reference_);
  }

  // Hands the weights to the tensor cores, and returns their sum before rounding.
  JAX_ATTN_DEVICE float exponentiate(Scores& scores, float factor) {
    float2 sums[2] = {};
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      float (&values)[kRun] = scores[run];
#pragma unroll
      for (int i = 0; i < kRun; i += 2) {
        const float2 x = ptx::fma(float2{values[i], values[i + 1]}, both(factor),
                                  both(Tiles::kPeak - reference_));
        const float2 y = takes_polynomial(i / 2) ? warp::polynomial_exp2(x)
                                                 : float2{ptx::exp2(x.x), ptx::exp2(x.y)};
        values[i] = y.x, values[i + 1] = y.y;
        sums[i / 2 % 2] = ptx::add(sums[i / 2 % 2], y);
      }
      store_weights(values, run);
    }
    ptx::finish_tensor_stores();
    arrive_at_leader<1>(own_.weights_ready.barrier);
    const float2 sum = ptx::add(sums[0], sums[1]);
    return sum.x + sum.y;
  }

  // Spread evenly over a run's pairs, so that both kinds of unit always have work.
  JAX_ATTN_DEVICE static bool takes_polynomial(int pair) {
    return !ptx::is_sm103() &&
           pair * Tiles::kPolynomialPairs % (kRun / 2) < Tiles::kPolynomialPairs;
  }

  JAX_ATTN_DEVICE void store_weights(const float (&weights)[kRun], int run) const {
    uint32_t words[kRunWords];
#pragma unroll
    for (int i = 0; i < kRunWords; ++i) {
      if constexpr (Tiles::kInFloat8) {
        const auto term = [&](int j) {
          return weights[i / 4 * fp8::kChunkTerms + fp8::key_of_term(i % 4 * 4 + j)];
        };
        words[i] = ptx::pack_float8(term(0), term(1), term(2), term(3));
      } else {
        words[i] = ptx::pack<Element>(weights[2 * i], weights[2 * i + 1]);
      }
    }
    tensor_rows_.start_store(words, run * kRunWords);
  }

  // Its arrival also says that the tensor cores have finished the iteration before.
  JAX_ATTN_DEVICE void send(RowFactors factors) {
    own_.factor_pipeline.acquire(factor_item_);
    own_.factors[own_.factor_pipeline.stage(factor_item_)][own_lane()] = factors;
    arrive_at_leader<1>(own_.factor_pipeline.full(factor_item_++));
  }

  JAX_ATTN_DEVICE void finish(const gpu::Task& task) {
    const Problem& problem = params_.problem;
    LogSum log_sum{(reference_ - Tiles::kPeak) * kLn2 + terms_.shift, ptx::log2(sum_) * kLn2};
    float factor = sum_ == 0.0f ? 0.0f : ptx::reciprocal(sum_);
    if (task.is_part()) {
      params_.partials.log_sums[task.first_partial_row + row_in_item()] = log_sum;
    } else if (Interval{0, task.sequence.queries.size()}.contains(query(task))) {
      const ResultRow row{task.sequence.batch, task.sequence.queries.begin + query(task),
                          task.head};
      factor *= row.complete(problem, log_sum);
      row.store_log_sum(problem, params_.buffers, log_sum);
    }
    send({factor, factor * sum_});
  }

  const ForwardParams<Tiles::kHead>& params_;
  ForwardStorage<Tiles>& shared_;
  QueryTile<Tiles>& own_;
  const TensorRows tensor_rows_;
  uint32_t iteration_ = 0;
  uint32_t factor_item_ = 0;
  RowTerms terms_;
  float reference_;  // a base-2 logit, at most kSlack below the row's maximum
  float sum_;
};

}  // namespace jax_attn::sm100
