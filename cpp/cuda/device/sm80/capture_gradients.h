// The gradients of the arrays that a score function reads. It follows the backward pass of every
// family: a block holds queries, and recomputes the gradient of their logits.
//
// Each score adds to the elements that it has read, which is a scatter with heavy conflicts. So a
// thread first sums each run of equal indices in a register, and then the block in shared memory.
#pragma once

#include <cstdint>

#include "core/centring.h"
#include "cuda/device/mma/side_tiles.h"
#include "cuda/device/scores/softmax_gradient.h"
#include "cuda/device/sm80/block.h"

namespace jax_attn::sm80 {

// Sums on their way to global memory. A slot belongs to the first address that asks for it, and any
// other that maps there goes straight on.
template <int kSlots, int kThreads>
struct SharedSums {
  float* owners[kSlots];
  float sums[kSlots];

  JAX_ATTN_DEVICE void clear() {
    for (int slot = ptx::thread_index(); slot < kSlots; slot += kThreads)
      owners[slot] = nullptr, sums[slot] = 0.0f;
  }

  JAX_ATTN_DEVICE void add(float* target, float value) {
    const int slot = reinterpret_cast<uint64_t>(target) / sizeof(float) % kSlots;
    ptx::claim_shared(&owners[slot], target) ? ptx::add_shared(&sums[slot], value)
                                             : ptx::reduce_add(target, value);
  }

  JAX_ATTN_DEVICE void pass_on() const {
    for (int slot = ptx::thread_index(); slot < kSlots; slot += kThreads) {
      if (owners[slot]) ptx::reduce_add(owners[slot], sums[slot]);
    }
  }
};

template <class Tiles>
struct CaptureStorage {
  using Element = typename Tiles::Element;

  SideTiles<Element, Tiles::kHeld, Tiles::kHeadSize, Tiles::kValueSize> held;
  SideTiles<Element, Tiles::kStreamed, Tiles::kHeadSize, Tiles::kValueSize, Tiles::Scores::kRun>
      streamed[Tiles::kStages];
  SharedSums<Tiles::kStages == 1 ? 128 : 512, Tiles::kThreads> sums;
  gpu::Task task;
};

template <class Tiles>
class CaptureBlock {
  using Element = typename Tiles::Element;
  using Math = typename Tiles::Math;
  using Scores = typename Tiles::Scores;
  using Features = typename Tiles::Features;
  static constexpr int kPartials = Features::ScoreCode::kPartials;
  static_assert(Tiles::kFragments == 1);

 public:
  using Storage = CaptureStorage<Tiles>;

  JAX_ATTN_DEVICE CaptureBlock(const BackwardParams<Tiles>& params, Storage& shared)
      : params_(params),
        shared_(shared),
        task_(shared.task),
        rows_(params.problem, task_),
        gain_(params.buffers.template gain_in<Element>(task_.sequence.batch)) {}

  JAX_ATTN_DEVICE void run() {
    if (task_.steps == 0) return;
    shared_.sums.clear();
    start_held_load<Tiles::kThreads>(shared_.held, side_rows(Side::kQueries), task_.first_row);
    const LoaderOf<decltype(shared_.streamed), Tiles::kThreads> keys(side_rows(Side::kKeys));
    const auto rows = rows_.tile(0, task_.head, {});
    statistics_ = {warp::PerRow::read(params_.statistics.normaliser, rows),
                   warp::PerRow::read(params_.statistics.delta, rows)};
#pragma unroll
    for (int i = 0; i < warp::kThreadRows; ++i) {
      statistics_.delta.values[i] +=
          CentredRow(params_.problem, params_.buffers, task_.sequence, task_.head, rows.live_row(i))
              .delta_error();
    }
    for_each_step<Tiles>(
        params_.work, task_, task_.head,
        [&](gpu::Step step, int stage, auto is_ragged) {
          keys.template start<decltype(is_ragged)::value>(shared_.streamed[stage], step.first);
        },
        [&](gpu::Step step, int stage, bool) {
          if (!rows_.see_nothing_of(step)) accumulate(step, stage);
        });
#pragma unroll
    for (auto& of_row : runs_) {
#pragma unroll
      for (Run& run : of_row) end(run);
    }
    ptx::sync_block();
    shared_.sums.pass_on();
  }

 private:
  struct Run {
    int capture = 0;
    int index = 0;
    float sum = 0.0f;
  };

  JAX_ATTN_DEVICE SideRows<Element> side_rows(Side side) const {
    return SideRows<Element>::of(params_.problem, params_.buffers, task_.sequence, side,
                                 task_.head);
  }

  JAX_ATTN_DEVICE void accumulate(gpu::Step step, int stage) {
    const auto& keys = shared_.streamed[stage];
    Scores scores[1], d_logits[1];
    clear(scores);
    clear(d_logits);
    add_scores<Math>(scores, shared_.held.for_scores, rows_.first_in_tile(), keys.for_scores);
    add_scores<Math>(d_logits, shared_.held.for_weights, rows_.first_in_tile(), keys.for_weights);

    const auto tile = rows_.tile(0, task_.head, step);
    const auto hook_tile =
        warp::hook_tile<Features>(params_.problem, [&] { return tile; }, Absent{});
    const float scale = task_.scale;
    Scores weights = scores[0];
    warp::softmax_gradient<Features, Scores>(params_.problem, params_.buffers, scale, gain_,
                                             tile.template kept<Features>(), statistics_, hook_tile)
        .template differentiate<GradientOf::kLogits>(weights, d_logits[0]);
    // The band also hides the rows before the first, which other kernels merely never store.
    if (step.partial || !rows_.see_all_of(step) || rows_.first(0) < 0)
      warp::hide_gradient(tile.template visible<Features>(step.partial), d_logits[0]);

    d_logits[0].for_each([&](float d_logit, int row, int column) {
      hook_tile.function.for_each_partial(
          row, column, scores[0].at(row, column) * scale,
          [&](int partial, int capture, int index, float derivative) {
            Run& run = runs_[row][partial];
            run.capture = capture;
            if (index != run.index) end(run);
            run.index = index;
            if (d_logit != 0.0f) run.sum += d_logit * derivative;  // which may be NaN where hidden
          });
    });
  }

  JAX_ATTN_DEVICE void end(Run& run) {
    if (run.sum == 0.0f) return;
    const Capture& capture = params_.problem.score_function.captures[run.capture];
    shared_.sums.add(
        params_.buffers.d_captures[run.capture] + capture.offset(task_.sequence.batch, run.index),
        run.sum * BackwardBuffers::inverse_of(gain_));
    run.sum = 0.0f;
  }

  const BackwardParams<Tiles>& params_;
  Storage& shared_;
  const gpu::Task& task_;
  const WarpRows<Tiles> rows_;
  const float gain_;
  warp::QueryStatistics<warp::PerRow> statistics_;
  Run runs_[warp::kThreadRows][kPartials];
};

template <class Tiles>
JAX_ATTN_DEVICE void run_kernel(SumCaptureGradients<Tiles>, const BackwardParams<Tiles>& params) {
  run_block<Tiles, CaptureBlock<Tiles>>(params);
}

}  // namespace jax_attn::sm80
