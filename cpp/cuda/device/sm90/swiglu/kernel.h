// A warpgroup of a SwiGLU block: 64 rows, by matching columns of the gate and the up projection.
#pragma once

#include <cstdint>

#include "cuda/device/sm90/matmul.h"
#include "cuda/device/sm90/specialised_block.h"
#include "cuda/device/sm90/swiglu/leading_bits.h"
#include "cuda/device/sm90/swiglu/producer.h"
#include "cuda/device/swiglu/gating.h"

namespace jax_attn::sm90 {

template <class Element>
class SwigluConsumer {
 public:
  using Storage = SwigluStorage<Element>;

  JAX_ATTN_DEVICE SwigluConsumer(const SwigluParams& params, Storage& shared, int consumer)
      : params_(params), shared_(shared), first_row_(consumer * kWarpgroupRows) {}

  // A tile's sums are only rounded at its end. Its SwiGLU and its stores run, a slice at a time,
  // beside the first products of the next.
  JAX_ATTN_DEVICE void run() {
    const SwigluCall& call = params_.call;
    Tile previous{.first_row = call.rows};
    for (uint32_t sequence = 0;; ++sequence) {
      const int claim = ptx::uniform(shared_.queue.await(sequence));
      if (claim >= params_.schedule.size()) break;
      Sums sums;
      sums.clear();
      start_step(sums);
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        if (slice + 1 < Stage::steps(call)) add_step(sums);
        previous.store_gated(call, slice);
      }
      add_later_steps(sums, Stage::steps(call) - 1 - kSlices);

      const PairSchedule::Tile place = params_.schedule.tile(claim, SwigluQueue::rank());
      previous.first_row = place.row * SwigluTiles::kRows + first_row_ + warp_first_row();
      previous.first_column = place.column * kColumns;
      if constexpr (Stage::kIsQuantised)
        dequantise(sums, previous.first_row, previous.first_column);
      previous.sums.round_from(sums);
    }
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) previous.store_gated(call, slice);
  }

 private:
  using Stage = SwigluStage<Element>;
  using Sums = Accumulator<Stage::kWidth>;
  using Tile = swiglu::RoundedTile<SwigluTiles::kColumns>;
  static constexpr int kColumns = SwigluTiles::kColumns, kSlices = Tile::kSlices;

  // In FP8, the leading bits take over the previous tile's registers.
  JAX_ATTN_DEVICE void add_later_steps(Sums& sums, int left) {
    if constexpr (Stage::kIsQuantised) {
      finish_steps(sums, 0);
      LeadingBits<Stage::kWidth> leading;
#pragma unroll 1
      for (; left > 0; left -= SwigluTiles::kExactSteps) {
        leading.take_from(sums);
        start_step(sums);
        finish_steps(sums, lesser(left, int{SwigluTiles::kExactSteps}) - 1);
      }
      leading.give_back_to(sums);
    } else {
      finish_steps(sums, left);
    }
  }

  // The running step, and so many more.
  JAX_ATTN_DEVICE void finish_steps(Sums& sums, int more) {
#pragma unroll 1
    for (; more > 0; --more) add_step(sums);
    finish_products<0>(sums);
    release(item_ - 1);
  }

  // It waits behind the running one, so that the tensor cores never idle.
  JAX_ATTN_DEVICE void add_step(Sums& sums) {
    start_step(sums);
    finish_products<1>();
    release(item_ - 2);
  }

  JAX_ATTN_DEVICE void start_step(Sums& sums) {
    const Stage& stage = shared_.stages[shared_.pipeline.stage(item_)];
    shared_.pipeline.wait(item_++);
    start_product<Into::kAccumulate, Stage::kDepth>(
        sums, stage.activations.rows(first_row_).in_cluster(), stage.weight_operand().in_cluster());
  }

  JAX_ATTN_DEVICE void release(uint32_t item) {
    shared_.pipeline.template release_in_cluster<SwigluTiles::kClusterBlocks>(item);
  }

  // Where the tile overhangs the output, it reads the nearest scales that exist.
  JAX_ATTN_DEVICE void dequantise(Sums& sums, int first_row, int first_column) const {
    const SwigluCall& call = params_.call;
    const auto row_scale = [&](int row) {
      return ptx::load_global(params_.row_scales +
                              lesser(first_row + warp::fragment_row(row), call.rows - 1));
    };
    const float row_scales[] = {row_scale(0), row_scale(1)};
    sums.for_each([&](float& value, int row, int column) {
      constexpr int kPanel = SwigluCall::kSizeMultiple;
      const int offset = Sums::column_offset(column - column % 2);
      const int panel =
          lesser(first_column + offset % kColumns / kPanel * kPanel, call.columns - kPanel);
      const float* const scales = call.weight_scales + offset / kColumns * call.columns + panel;
      value *= row_scales[row] *
               warp::Run<float, 2>::at(scales + Sums::first_column() + offset % kPanel)[column % 2];
    });
  }

  const SwigluParams& params_;
  Storage& shared_;
  const int first_row_;
  uint32_t item_ = 0;
};

template <class Element>
JAX_ATTN_DEVICE void run_kernel(Swiglu<Element>, const SwigluParams& params) {
  run_specialised_block<SwigluRoles, SwigluProducer<Element>, SwigluConsumer<Element>>(params);
}

}  // namespace jax_attn::sm90
