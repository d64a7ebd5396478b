// The warp of a forward block that issues the products.
//
// A tile's P V trails its Q K by an iteration, also from one item into the next. So each tile's
// softmax has the time of the other tile's two products:
//
//   tensor cores | PV 0, QK 0 | PV 1, QK 1 | PV 0, QK 0 |
//   softmax      | tile 1     | tile 0     | tile 1     |
#pragma once

#include "cuda/device/sm100/forward/storage.h"

namespace jax_attn::sm100 {

template <class Tiles>
class ForwardProducts {
 public:
  JAX_ATTN_DEVICE explicit ForwardProducts(ForwardStorage<Tiles>& shared)
      : shared_(shared), tensor_memory_(ptx::uniform(shared.tensor_memory)) {}

  JAX_ATTN_DEVICE void run() {
    for (uint32_t item = 0; shared_.queue.has(item); ++item) {
      const int steps = ptx::uniform(shared_.queue[item].steps);
      shared_.queue.pop(item);
      // Enough empty items would fill the queue behind the one that waits for its last P V.
      if (steps == 0) catch_up();
#pragma unroll 1
      for (int step = 0; step < steps; ++step) iterate({step == 0, step == steps - 1});
    }
    catch_up();
  }

 private:
  static constexpr int kLastTile = Tiles::kQueryTiles - 1;

  // Within its item.
  struct Place {
    bool is_first;
    bool is_last;
  };

  JAX_ATTN_DEVICE void iterate(Place place) {
#pragma unroll
    for (int tile = 0; tile <= kLastTile; ++tile) {
      if (is_behind_) multiply_values(tile);
      multiply_keys(tile, place);
    }
    is_behind_ = true, previous_ = place;
    ++iteration_, query_item_ += place.is_last;
  }

  JAX_ATTN_DEVICE void catch_up() {
#pragma unroll
    for (int tile = 0; tile <= kLastTile; ++tile) {
      if (is_behind_) multiply_values(tile);
    }
    is_behind_ = false;
  }

  // The scores overwrite the weights of the iteration before, which the tensor cores have read by
  // then.
  JAX_ATTN_DEVICE void multiply_keys(int tile, Place place) {
    QueryTile<Tiles>& own = shared_.tiles[tile];
    const uint32_t keys = 2 * iteration_;
    if (place.is_first) own.queries.wait(query_item_);
    if (tile == 0) shared_.pipeline.wait(keys);
    ptx::fence_after_sync();
    if (!ptx::elect_one()) return;
    start_product<typename Tiles::Scores>(tensor_memory_ + Tiles::scores_column(tile),
                                          ptx::shared_address(&shared_.queries[tile]),
                                          address_of(keys), false);
    ptx::commit_mmas<1>(own.scores_ready.barrier);
    if (place.is_last && !Tiles::kInFloat8) ptx::commit_mmas<1>(own.queries.empty(query_item_));
    if (tile == kLastTile) ptx::commit_mmas<1>(shared_.pipeline.empty(keys));
  }

  JAX_ATTN_DEVICE void multiply_values(int tile) {
    QueryTile<Tiles>& own = shared_.tiles[tile];
    const uint32_t values = 2 * iteration_ - 1;
    if (tile == 0) shared_.pipeline.wait(values);
    own.weights_ready.wait(iteration_ - 1);
    if (!ptx::elect_one()) return;
    start_product<typename Tiles::Output>(tensor_memory_ + Tiles::output_column(tile),
                                          tensor_memory_ + Tiles::scores_column(tile),
                                          address_of(values), !previous_.is_first);
    if (previous_.is_last) ptx::commit_mmas<1>(own.output_ready.barrier);
    if (tile == kLastTile) ptx::commit_mmas<1>(shared_.pipeline.empty(values));
  }

  JAX_ATTN_DEVICE uint32_t address_of(uint32_t item) const {
    return ptx::shared_address(&shared_.streamed[shared_.pipeline.stage(item)]);
  }

  ForwardStorage<Tiles>& shared_;
  const uint32_t tensor_memory_;
  uint32_t iteration_ = 0;
  uint32_t query_item_ = 0;
  bool is_behind_ = false;
  Place previous_{};
};

}  // namespace jax_attn::sm100
