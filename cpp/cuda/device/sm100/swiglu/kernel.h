// A pair of blocks of the Blackwell product with SwiGLU for its epilogue.
#pragma once

#include "core/swiglu.h"
#include "cuda/device/sm100/block.h"
#include "cuda/device/sm100/swiglu/config.h"
#include "cuda/device/swiglu/gating.h"

namespace jax_attn::sm100 {

template <class Tiles>
struct SwigluStorage {
  // The tiles only count bytes here.
  using Rows = SharedTile<BFloat16, kTile, tma::kPanelColumns>;
  using Weights =
      std::conditional_t<Tiles::kIsQuantised, Rows, SharedTile<BFloat16, Tiles::kDepth, kTile>>;

  // Each block needs the scales of all 256 columns.
  enum Scaled { kActivations, kGate, kUp, kScaledParts };
  static constexpr int kScaleBytes = kScaledParts * Tiles::kScaleTiles * sizeof(ScaleTile);

  Rows activations[Tiles::kStages];
  Weights weights[Tiles::kStages];
  alignas(128) ScaleTile scales[Tiles::kStages][kScaledParts][greater(Tiles::kScaleTiles, 1)];
  Pipeline<Tiles::kStages> pipeline;
  Pipeline<Tiles::kResults> results;
  uint32_t tensor_memory;

  JAX_ATTN_DEVICE void initialise() {
    pipeline.initialise(1);
    results.initialise(Tiles::kBlocks * SwigluRoles::kMatrixWarp);
  }
};

template <class Tiles>
class SwigluBlock {
  using Element = typename Tiles::Element;
  using Storage = SwigluStorage<Tiles>;
  using Place = PairSchedule::Tile;
  using Rounded = uint32_t[kRun / 2];  // pairs of bfloat16
  static constexpr int kBlocks = Tiles::kBlocks, kGroupColumns = kTile / 2;

 public:
  JAX_ATTN_DEVICE SwigluBlock(const SwigluParams& params, Storage& shared)
      : params_(params),
        shared_(shared),
        rank_(block_rank<kBlocks>()),
        steps_(ceil_div(params.call.channels, Tiles::kDepth)) {}

  // By one thread of each block.
  JAX_ATTN_DEVICE void load() const {
    uint32_t item = 0;
    for_each_tile([&](uint32_t, Place place) {
#pragma unroll 1
      for (int step = 0; step < steps_; ++step) load_stage(item++, place, step);
    });
    shared_.pipeline.drain(item);  // the block must outlive the tensor cores' last arrivals
  }

  // By one warp of the first block.
  JAX_ATTN_DEVICE void multiply() const {
    const uint32_t tensor_memory = ptx::uniform(shared_.tensor_memory);
    uint32_t item = 0;
    for_each_tile([&](uint32_t iteration, Place) {
      shared_.results.acquire(iteration);
#pragma unroll 1
      for (int step = 0; step < steps_; ++step, ++item) {
        shared_.pipeline.wait(item);
        ptx::fence_after_sync();
        if (!ptx::elect_one()) continue;
        multiply_stage(shared_.pipeline.stage(item), tensor_memory, result_column(iteration),
                       step > 0);
        ptx::commit_mmas<kBlocks>(shared_.pipeline.empty(item));
        if (step == steps_ - 1) ptx::commit_mmas<kBlocks>(shared_.results.full(iteration));
      }
    });
  }

  // By a group. It takes all of its sums into registers first, so that the next tile can begin.
  JAX_ATTN_DEVICE void finish(int group) const {
    const TensorRows rows(shared_.tensor_memory + group * kGroupColumns);
    for_each_tile([&](uint32_t iteration, Place place) {
      const int row = place.row * kTile + own_lane(),
                column = place.column * kTile + group * kGroupColumns;
      const float factor = row_factor(lesser(row, params_.call.rows - 1));
      Rounded gate[kGroupColumns / kRun], up[kGroupColumns / kRun];
      shared_.results.wait(iteration);
      ptx::fence_after_sync();
#pragma unroll
      for (int run = 0; run < kGroupColumns / kRun; ++run) {
        const int held = result_column(iteration) + run * kRun,
                  first = lesser(column + run * kRun, params_.call.columns - kRun);
        take(gate[run], rows, held, factor, first);
        take(up[run], rows, held + kTile, factor, params_.call.columns + first);
      }
      arrive_at_leader<kBlocks>(shared_.results.empty(iteration));
#pragma unroll
      for (int run = 0; run < kGroupColumns / kRun; ++run)
        store_gated(gate[run], up[run], row, column + run * kRun);
    });
  }

 private:
  // The pairs take the tiles in turn, as all are equally long.
  template <class Visit>
  JAX_ATTN_DEVICE void for_each_tile(Visit visit) const {
    const int pairs = ptx::block_count() / kBlocks, size = params_.schedule.size();
    uint32_t iteration = 0;
#pragma unroll 1
    for (int index = ptx::block_index() / kBlocks; index < size; index += pairs)
      visit(iteration++, params_.schedule.tile(index, rank_));
  }

  JAX_ATTN_DEVICE int result_column(uint32_t iteration) const {
    return shared_.results.stage(iteration) * Tiles::kWidth;
  }

  JAX_ATTN_DEVICE void load_stage(uint32_t item, Place place, int step) const {
    const int stage = shared_.pipeline.stage(item), depth = step * tma::kPanelColumns;
    ptx::Mbarrier& barrier = shared_.pipeline.full(item);
    shared_.pipeline.acquire(item);
    expect_from_each<kBlocks>(
        barrier,
        sizeof(typename Storage::Rows) + sizeof(typename Storage::Weights) + Storage::kScaleBytes);
    load_tile<kBlocks>(shared_.activations[stage], params_.activations, depth,
                       {0, 0, place.row * kTile}, barrier);
    if constexpr (Tiles::kIsQuantised) {
      load_tile<kBlocks>(shared_.weights[stage], params_.weight, depth,
                         {rank_, 0, place.column * kTile}, barrier);
    } else {
      load_tile<kBlocks>(shared_.weights[stage], params_.weight, place.column * kTile,
                         {0, rank_, depth}, barrier);
    }
    if constexpr (Tiles::kScaleTiles > 0) {
      const auto load_scales = [&](int part, const TensorMap& map, int tile_of_rows) {
        load_box<kBlocks>(ptx::shared_address(shared_.scales[stage][part]), map, 0,
                          {tile_of_rows, 0, step * Tiles::kScaleRows}, barrier);
      };
      load_scales(Storage::kActivations, params_.activation_scales, place.row);
      load_scales(Storage::kGate, params_.weight_scales, place.column);
      load_scales(Storage::kUp, params_.weight_scales,
                  params_.schedule.column_tiles + place.column);
    }
  }

  // A tile of scales takes four columns. Those of the up projection follow the gate's, as one
  // operand.
  JAX_ATTN_DEVICE void multiply_stage(int stage, uint32_t tensor_memory, int column,
                                      bool accumulates) const {
    using Step = typename Tiles::Step;
    const uint32_t a = ptx::shared_address(&shared_.activations[stage]),
                   b = ptx::shared_address(&shared_.weights[stage]);
    if constexpr (Tiles::kScaleTiles == 0) {
      start_product<Step>(tensor_memory + column, a, b, accumulates);
    } else {
      constexpr int kTileSteps = Step::kSteps / Tiles::kScaleTiles;
#pragma unroll
      for (int step = 0; step < Step::kSteps; ++step) {
        const int tile = step / kTileSteps;
        const auto scales = [&](int part) {
          return tensor_memory + Tiles::kScalesColumn + (tile * Storage::kScaledParts + part) * 4;
        };
#pragma unroll
        for (int part = 0; part < Storage::kScaledParts && step % kTileSteps == 0; ++part) {
          ptx::start_scale_copy<kBlocks>(
              scales(part),
              describe_scales(ptx::shared_address(&shared_.scales[stage][part][tile])));
        }
        ptx::start_scaled_mma<Element, kBlocks>(
            tensor_memory + column, Step::A::at(a, step), Step::B::at(b, step),
            Step::instruction(step), accumulates || step > 0, scales(Storage::kActivations),
            scales(Storage::kGate));
      }
    }
  }

  // From the column `held` of tensor memory, which has the sums for this column of the weight.
  JAX_ATTN_DEVICE void take(Rounded& rounded, const TensorRows& rows, int held, float factor,
                            int column) const {
    float sums[1][kRun];
    rows.load(sums, held);
#if __CUDACC_VER_MAJOR__ == 12
    // Its ptxas would load the scales of all runs at once, and spill. Now they must await the sums.
    column += ptx::bits_of(sums[0][0]) & ptx::opaque_zero();
#endif
    const auto scaled = [&](int i) {
      if constexpr (std::is_same_v<Element, Float8>) {
        const float* const scales = params_.call.weight_scales + column;
        return sums[0][i] * (factor * warp::Run<float, 4>::at(scales + i - i % 4)[i % 4]);
      } else {
        return sums[0][i] * factor;
      }
    };
#pragma unroll
    for (int i = 0; i < kRun; i += 2)
      rounded[i / 2] = ptx::pack<BFloat16>(scaled(i), scaled(i + 1));
  }

  // With every rounding of a chain of bfloat16 operations.
  JAX_ATTN_DEVICE void store_gated(const Rounded& gate, const Rounded& up, int row,
                                   int column) const {
    const SwigluCall& call = params_.call;
    if (row >= call.rows || column >= call.columns) return;
    store_run(call.out + int64_t{row} * call.columns + column, kRun, [&](int i) {
      const uint32_t opening =
          ptx::pack<BFloat16>(swiglu::silu(ptx::widen<BFloat16>(gate[i / 2], i % 2)), 0.0f);
      return ptx::widen<BFloat16>(opening, 0) * ptx::widen<BFloat16>(up[i / 2], i % 2);
    });
  }

  JAX_ATTN_DEVICE float row_factor(int row) const {
    if constexpr (std::is_same_v<Element, Float8>) {
      return ptx::load_global(params_.row_scales + row);
    } else if constexpr (std::is_same_v<Element, NvFloat4>) {
      return ptx::reciprocal(ptx::load_global(params_.gains) * ptx::load_global(params_.gains + 1));
    } else {
      return 1.0f;
    }
  }

  const SwigluParams& params_;
  Storage& shared_;
  const int rank_;
  const int steps_;
};

template <class Element>
JAX_ATTN_DEVICE void run_kernel(Swiglu<Element>, const SwigluParams& params) {
  using Tiles = SwigluTiles<Element>;
  run_block<Tiles::kBlocks, SwigluStorage<Tiles>>([&](SwigluStorage<Tiles>& shared) {
    const SwigluBlock<Tiles> block(params, shared);
    const int own_warp = warp::index();
    if (own_warp < SwigluRoles::kMatrixWarp) {
      block.finish(own_warp / kGroupWarps);
    } else if (own_warp == SwigluRoles::kMatrixWarp) {
      if (block_rank<Tiles::kBlocks>() == 0) block.multiply();
    } else if (ptx::elect_one()) {
      block.load();
    }
    ptx::sync_warp();
  });
}

}  // namespace jax_attn::sm100
