// What the producer and the consumers of a SwiGLU block share, and the producer.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/swiglu.h"
#include "cuda/device/sm90/cluster_queue.h"
#include "cuda/device/sm90/swiglu/config.h"
#include "cuda/device/tma/pipeline.h"
#include "cuda/device/tma/shared_tile.h"

namespace jax_attn::sm90 {

// An item takes at least one stage, so the stages bound how far a producer gets ahead.
using SwigluQueue = ClusterQueue<SwigluTiles::kClusterBlocks, 2 * SwigluTiles::kStages>;

// One step of the sum: 128 bytes of each row of activations, and the weights that they meet.
template <class Element>
struct SwigluStage {
  static constexpr bool kIsQuantised = std::is_same_v<Element, Float8>;
  static constexpr int kDepth = kPanelRowBytes / sizeof(Element);
  static constexpr int kWidth = 2 * SwigluTiles::kColumns;

  SharedTile<Element, SwigluTiles::kRows, kPanelColumns> activations;
  std::conditional_t<kIsQuantised, SharedTile<Element, kWidth, kPanelColumns>,
                     SharedTile<Element, kDepth, kWidth>>
      weights;

  JAX_ATTN_DEVICE static int steps(const SwigluCall& call) {
    return ceil_div(call.channels, kDepth);
  }

  JAX_ATTN_DEVICE auto weight_operand() const {
    if constexpr (kIsQuantised) {
      return weights.rows();
    } else {
      return weights.columns();
    }
  }
};

template <class Element>
struct SwigluStorage {
  SwigluStage<Element> stages[SwigluTiles::kStages];
  Pipeline<SwigluTiles::kStages> pipeline;
  SwigluQueue queue;

  JAX_ATTN_DEVICE void initialise() {
    pipeline.initialise(SwigluTiles::kClusterBlocks * SwigluRoles::kConsumerWarps);
    queue.initialise();
  }
};

// The one thread that fills the stages. Of shared weights, one block reads the gate's and the other
// the up projection's, each for both.
template <class Element>
class SwigluProducer {
 public:
  using Storage = SwigluStorage<Element>;

  JAX_ATTN_DEVICE SwigluProducer(const SwigluParams& params, Storage& shared)
      : params_(params), shared_(shared) {}

  JAX_ATTN_DEVICE void run() {
    ptx::prefetch_tensor_map(params_.activations);
    ptx::prefetch_tensor_map(params_.weight);
    for (uint32_t sequence = 0;; ++sequence) {
      shared_.queue.request(sequence, params_.claimed);
      const int claim = shared_.queue.await(sequence);
      if (claim >= params_.schedule.size()) break;
      const PairSchedule::Tile tile = params_.schedule.tile(claim, SwigluQueue::rank());
#pragma unroll 1
      for (int step = 0; step < Stage::steps(params_.call); ++step) load_tiles(tile, step);
    }
    // A block must outlive the other's last arrivals at its barriers.
    shared_.pipeline.drain(item_);
  }

 private:
  using Stage = SwigluStage<Element>;
  static constexpr uint16_t kBothBlocks = 0b11;

  JAX_ATTN_DEVICE void load_tiles(PairSchedule::Tile tile, int step) {
    shared_.pipeline.acquire(item_);
    Stage& stage = shared_.stages[shared_.pipeline.stage(item_)];
    ptx::Mbarrier& barrier = shared_.pipeline.publish_copies(item_++, sizeof stage);
    const int depth = step * kPanelColumns;
    ptx::tma_load(stage.activations.box_address(0, 0), params_.activations, depth, 0,
                  tile.row * SwigluTiles::kRows, 0, barrier);
    if (tile.shares_weights) {
      for_each_box(stage, tile, SwigluQueue::rank(), depth,
                   [&](uint32_t address, int x, int y, int z, int w) {
                     ptx::tma_multicast(address, params_.weight, x, y, z, w, barrier, kBothBlocks);
                   });
      return;
    }
    for (int half = 0; half < 2; ++half) {
      for_each_box(stage, tile, half, depth, [&](uint32_t address, int x, int y, int z, int w) {
        ptx::tma_load(address, params_.weight, x, y, z, w, barrier);
      });
    }
  }

  // Calls `load(address, coordinates...)` for the gate's half of the weights (0) or the other (1).
  template <class Load>
  JAX_ATTN_DEVICE static void for_each_box(Stage& stage, PairSchedule::Tile tile, int half,
                                           int depth, Load load) {
    const int source = tile.column * SwigluTiles::kColumns, target = half * SwigluTiles::kColumns;
    if constexpr (Stage::kIsQuantised) {
      load(stage.weights.box_address(target, 0), depth, 0, source, half);
    } else {
#pragma unroll
      for (int column = 0; column < SwigluTiles::kColumns; column += kPanelColumns) {
        load(stage.weights.box_address(0, target + column), source + column, half, depth, 0);
      }
    }
  }

  const SwigluParams& params_;
  Storage& shared_;
  uint32_t item_ = 0;
};

}  // namespace jax_attn::sm90
