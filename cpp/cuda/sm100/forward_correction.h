// The warps of a forward block that own the outputs: they rescale them, and at the end write them.
#pragma once

#include "cuda/sm100/forward_block.h"

namespace jax_attn::sm100 {

template <class Tiles>
class ForwardCorrection {
  using Element = typename Tiles::Element;
  using RunEnd = warp::RunEnd<Element, kTile>;

  // The output's earlier runs, and what it has been rescaled by since.
  struct EarlierOutput {
    warp::EarlierRuns<Tiles::kHead> runs;
    float factor = 1.0f;
  };

 public:
  JAX_ATTN_DEVICE ForwardCorrection(const ForwardParams<Tiles::kHead>& params,
                                    ForwardStorage<Tiles>& shared)
      : params_(params), shared_(shared) {}

  JAX_ATTN_DEVICE void run() {
    for_each_tile([&](int tile) { release(tile); });
    for (uint32_t item = 0; shared_.queue.has(item); ++item) {
      const gpu::Plan& plan = shared_.queue[item];
      EarlierOutput earlier[Tiles::kQueryTiles];
#pragma unroll 1
      for (int step = 1; step < plan.steps; ++step, ++note_) {
        const RunEnd end{plan.steps - 1u - step, plan.steps - 1u};
        for_each_tile([&](int tile) { correct(tile, end, earlier[tile]); });
      }
      for_each_tile([&](int tile) { finish(tile, plan); });
      ++note_, outputs_ += plan.steps > 0;
      shared_.queue.pop(item);
    }
  }

 private:
  template <class Visit>
  JAX_ATTN_DEVICE static void for_each_tile(Visit visit) {
#pragma unroll 1
    for (int tile = 0; tile < Tiles::kQueryTiles; ++tile) visit(tile);
  }

  JAX_ATTN_DEVICE TensorRows output(int tile) const {
    return TensorRows(shared_.tensor_memory + Tiles::output_column(tile));
  }

  // For the next P V, which after an item's last is the first of the next item.
  JAX_ATTN_DEVICE void release(int tile) {
    hand_over<1>(shared_.tiles[tile].weights_ready.barrier);
  }

  JAX_ATTN_DEVICE Note receive(int tile) {
    QueryTile<Tiles>& own = shared_.tiles[tile];
    own.note_pipeline.wait(note_);
    const Note note = own.notes[own.note_pipeline.stage(note_)][own_lane()];
    own.note_pipeline.release(note_);
    return note;
  }

  // FP8's own error is far above the drift of a long sum.
  JAX_ATTN_DEVICE void correct(int tile, RunEnd end, EarlierOutput& earlier) {
    const float factor = receive(tile).factor;
    if (ptx::any_lane(factor != 1.0f || params_.problem.rescales_always)) {
      ptx::fence_after_sync();
      output(tile).template update<Tiles::kHead>(
          [=](float2& pair, int) { pair = ptx::multiply(pair, both(factor)); });
      if constexpr (!Tiles::kInFloat8) earlier.factor *= factor;
    }
    if (!Tiles::kInFloat8 && end) [[unlikely]] {
      ptx::fence_after_sync();
      output(tile).end_run(end, earlier.runs, earlier.factor);
      earlier.factor = 1.0f;
    }
    release(tile);
  }

  JAX_ATTN_DEVICE void finish(int tile, const gpu::Plan& plan) {
    const Note note = receive(tile);
    const bool has_output = plan.steps > 0;
    [[maybe_unused]] const fp8::Channels<Tiles::kHead>* channels = nullptr;
    if constexpr (Tiles::kInFloat8) channels = &params_.channels_of(plan);
    if (has_output) shared_.tiles[tile].output_ready.wait(outputs_);
#pragma unroll 1
    for (int column = 0; column < params_.problem.value_head_size; column += kRun) {
      float values[1][kRun] = {};
      if (has_output) output(tile).load(values, column);
      store(plan, tile * kTile + own_lane(), column, [&](int i) {
        const float value = values[0][i] * note.factor;
        if constexpr (Tiles::kInFloat8) {
          if (has_output) return dequantised(value, *channels, column, i, note);
        }
        return value;
      });
    }
    if (has_output) release(tile);
  }

  JAX_ATTN_DEVICE static float dequantised(float value, const fp8::Channels<Tiles::kHead>& channels,
                                           int column, int i, Note note) {
    const auto at = [&](const float* row) {
      return warp::Run<float, 4>::at(row + column + i - i % 4)[i % 4];
    };
    return ptx::fma(value, at(channels.value_scales),
                    note.share_of_mean * at(channels.value_means));
  }

  template <class Value>
  JAX_ATTN_DEVICE void store(const gpu::Plan& plan, int row, int column, Value value) const {
    const Problem& problem = params_.problem;
    const int channels = problem.value_head_size, query = plan.first_row + row;
    if (plan.is_part()) {
      const int64_t offset = int64_t{plan.first_partial_row + row} * channels;
      store_run(params_.partials.outs + offset + column, channels - column, value);
    } else if (Interval{0, plan.sequence.queries.size()}.contains(query)) {
      const int64_t offset = problem.out_layout().offset(
          plan.sequence.batch, plan.sequence.queries.begin + query, plan.head);
      store_run(static_cast<Element*>(params_.buffers.out) + offset + column, channels - column,
                value);
    }
  }

  const ForwardParams<Tiles::kHead>& params_;
  ForwardStorage<Tiles>& shared_;
  uint32_t note_ = 0;
  uint32_t outputs_ = 0;
};

}  // namespace jax_attn::sm100
