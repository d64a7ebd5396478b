// The warps of a backward block that make P and dS. A thread has one key, and half of the queries.
//
//   P = exp(logit - lse)    dS = P * (dP - delta)
#pragma once

#include "cuda/device/sm100/backward/storage.h"
#include "cuda/device/sm100/score_row.h"

namespace jax_attn::sm100 {

template <class Tiles>
class BackwardSoftmax {
  using Element = typename Tiles::Element;
  using Storage = BackwardStorage<Tiles>;
  static constexpr int kBlocks = Tiles::kBlocks, kQueries = Tiles::kPanel, kRuns = kQueries / kRun;
  using Weights = float[kRuns][kRun];
  using Rounded = uint32_t[kQueries / 2];

 public:
  JAX_ATTN_DEVICE BackwardSoftmax(const BackwardParams<Tiles>& params, Storage& shared, int half)
      : params_(params),
        shared_(shared),
        task_(shared.task),
        half_(half),
        rows_(shared.tensor_memory),
        key_(task_.first_row + block_rank<kBlocks>() * kTile + own_lane()),
        gain_(params.buffers.template gain_in<Element>(task_.sequence.batch)) {}

  JAX_ATTN_DEVICE void run() const {
    // A key before the sequence sees nothing, and must: its weights could overflow, and reach dQ.
    const Interval unmasked =
        task_.sequence.with_rows(Side::kKeys)
            .seen_by_all(Interval::of_size(key_ - warp::lane(), warp::kThreads));
    warp::EarlierRuns<Tiles::kHead> earlier;
    params_.for_each_step(task_, [&](uint32_t iteration, int, gpu::Step step) {
      // A gradient rests from when its tile of scores is ready until that tile's operand is.
      const auto end_run_if_due = [&](int owner, int column) {
        const warp::RunEnd<Element, kTile> end{task_.steps - 1u - iteration, task_.steps - 1u};
        if (end && iteration > 0 && half_ == owner) [[unlikely]]
          TensorRows(shared_.tensor_memory + column).end_run(end, earlier);
      };
      step.first += half_ * kQueries;
      const bool needs_mask =
          step.partial || !unmasked.contains(Interval::of_size(step.first, kQueries));
      const auto& statistics = shared_.statistics[shared_.statistics_pipeline.stage(iteration)];
      Weights weights;
      Rounded d_scores;
      shared_.statistics_pipeline.wait(iteration);
      shared_.scores_ready.wait(iteration);
      end_run_if_due(1, Tiles::kValueGradientColumn);
      make_weights(weights, statistics.normaliser + half_ * kQueries, step, needs_mask);
      shared_.d_weights_ready.wait(iteration);
      end_run_if_due(0, Tiles::kKeyGradientColumn);
      make_d_scores(d_scores, statistics.delta + half_ * kQueries, weights);
      shared_.statistics_pipeline.release(iteration);
      store_for_d_query(d_scores, iteration);
    });
    store_held_gradient();
  }

 private:
  // Two of a row of statistics, from loads of four.
  JAX_ATTN_DEVICE static float2 negated_pair(const float* row, int query) {
    const float4 four = ptx::load_shared(reinterpret_cast<const float4*>(row) + query / 4);
    return query % 4 == 0 ? float2{-four.x, -four.y} : float2{-four.z, -four.w};
  }

  JAX_ATTN_DEVICE void make_weights(Weights& weights, const float* normalisers, gpu::Step step,
                                    bool needs_mask) const {
    const float2 factor = both(task_.scale * kLog2E);
    rows_.load(weights, Tiles::kScoresColumn + half_ * kQueries);
#pragma unroll
    for (int query = 0; query < kQueries; query += 2) {
      float* const pair = &weights[query / kRun][query % kRun];
      const float2 x = ptx::fma(float2{pair[0], pair[1]}, factor, negated_pair(normalisers, query));
      pair[0] = ptx::exp2(x.x), pair[1] = ptx::exp2(x.y);
    }
#pragma unroll
    for (int run = 0; run < kRuns && needs_mask; ++run) {
      replace_hidden(weights[run], 0.0f, params_.problem, task_.sequence, Side::kKeys, key_,
                     {step.first + run * kRun, step.partial});
    }
    Rounded rounded;
#pragma unroll
    for (int query = 0; query < kQueries; query += 2) {
      const float* const pair = &weights[query / kRun][query % kRun];
      rounded[query / 2] = ptx::pack<Element>(pair[0], pair[1]);
    }
    publish_operand(rounded, Tiles::kScoresColumn, shared_.weights_ready);
  }

  JAX_ATTN_DEVICE void make_d_scores(Rounded& d_scores, const float* deltas,
                                     const Weights& weights) const {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      float d_weights[1][kRun];
      rows_.load(d_weights, Tiles::kWeightGradientColumn + half_ * kQueries + run * kRun);
#pragma unroll
      for (int i = 0; i < kRun; i += 2) {
        const float2 centred = ptx::fma(float2{d_weights[0][i], d_weights[0][i + 1]}, both(gain_),
                                        negated_pair(deltas, run * kRun + i));
        const float2 pair = ptx::multiply(float2{weights[run][i], weights[run][i + 1]}, centred);
        d_scores[(run * kRun + i) / 2] = ptx::pack<Element>(pair.x, pair.y);
      }
    }
    publish_operand(d_scores, Tiles::kWeightGradientColumn, shared_.d_scores_ready);
  }

  JAX_ATTN_DEVICE void publish_operand(const Rounded& words, int column, Signal& ready) const {
    rows_.start_store(words, column + Tiles::operand_column(half_));
    ptx::finish_tensor_stores();
    arrive_at_leader<kBlocks>(ready.barrier);
  }

  // dQ sums over the keys, so it needs dS transposed, which only shared memory can give.
  JAX_ATTN_DEVICE void store_for_d_query(const Rounded& d_scores, uint32_t iteration) const {
    const auto& panel = shared_.d_scores_of(half_);
    if (iteration > 0)
      shared_.d_query_ready.wait(iteration - 1), shared_.d_scores_summed.wait(iteration - 1);
#pragma unroll
    for (int query = 0; query < kQueries; query += tma::kChunkColumns) {
      const uint32_t* const words = d_scores + query / 2;
      ptx::store_shared_words(panel.chunk_address(own_lane(), query),
                              {words[0], words[1], words[2], words[3]});
    }
    ptx::fence_async_proxy();
    tma::arrive_as_warp(shared_.d_scores_stored.barrier);
  }

  // One group writes dK, and the other dV.
  JAX_ATTN_DEVICE void store_held_gradient() const {
    const Problem& problem = params_.problem;
    const Sequence& sequence = task_.sequence;
    const bool is_of_keys = half_ == 0, has_sums = task_.steps > 0;
    const Layout layout = is_of_keys ? problem.key_layout() : problem.value_layout();
    Element* const row =
        static_cast<Element*>(is_of_keys ? params_.buffers.d_key : params_.buffers.d_value) +
        layout.offset(sequence.batch, sequence.keys.begin + key_, problem.key_head(task_.head));
    const float factor = is_of_keys ? task_.scale * BackwardBuffers::inverse_of(gain_) : 1.0f;
    if (has_sums) shared_.all_ready.wait(0);
#pragma unroll 1
    for (int column = 0; column < layout.head_size; column += kRun) {
      float values[1][kRun] = {};
      if (has_sums)
        rows_.load(values,
                   (is_of_keys ? Tiles::kKeyGradientColumn : Tiles::kValueGradientColumn) + column);
      if (!Interval{0, sequence.keys.size()}.contains(key_)) continue;
      store_run(row + column, layout.head_size - column,
                [&](int i) { return values[0][i] * factor; });
    }
  }

  const BackwardParams<Tiles>& params_;
  Storage& shared_;
  const gpu::Task& task_;
  const int half_;
  const TensorRows rows_;
  const int key_;
  const float gain_;
};

}  // namespace jax_attn::sm100
