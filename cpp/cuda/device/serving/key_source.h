// Where keys come from: a warp finds a slab of them in the cache, paged or contiguous, and copies
// their rows to shared memory. Keys that the task does not see become zeros, as they may be NaN.
#pragma once

#include <cstdint>

#include "cuda/device/ptx/async_copy.h"
#include "cuda/device/serving/config.h"
#include "cuda/device/warp/lanes.h"

namespace jax_attn::serving {

inline constexpr int kNoRow = -1;

// One lane's key. Making it starts the load of its page's id, which only `place` waits for.
class LaneKey {
 public:
  JAX_ATTN_DEVICE LaneKey(const Problem& problem, const ServingTask& task, int key)
      : key_(task.keys.contains(key) ? key : kNoRow),
        page_id_(is_live() ? task.request.look_up(problem, key) : 0) {}
  LaneKey() = default;

  JAX_ATTN_DEVICE bool is_live() const { return key_ != kNoRow; }

  JAX_ATTN_DEVICE CachePlace place(const Problem& problem, const ServingTask& task) const {
    return task.request.place_of(problem, key_, page_id_);
  }

  JAX_ATTN_DEVICE int row(const Problem& problem, const ServingTask& task) const {
    return is_live() ? problem.cache_strides.row_of(place(problem, task), task.key_head) : kNoRow;
  }

 private:
  int key_;
  int page_id_;
};

// Starts the copies of `kRows` rows of an array into a tile's from `first_row`. Lane l says which
// row goes l-th, and the lanes then spread along the rows, so that each is read in one piece.
template <class Element, int kRows, int kColumns, class Tile>
JAX_ATTN_DEVICE void copy_rows(ptx::CachePolicy policy, Tile& tile, int first_row,
                               const void* array, int row_bytes, int own_row) {
  constexpr int kRowLanes = kColumns / warp::kChunkElements<Element>;
  static_assert(warp::kThreads % kRowLanes == 0, "a round copies whole rows");
  const uint32_t lane = warp::lane(), chunk = lane % kRowLanes;
  const uint8_t* const first = static_cast<const uint8_t*>(array) + chunk * warp::kChunkBytes;
  const bool has_chunk = int(chunk) * warp::kChunkBytes < row_bytes;
#pragma unroll(8)
  for (int rows = 0; rows < kRows; rows += warp::kThreads / kRowLanes) {
    const int index = rows + lane / kRowLanes, row = ptx::shuffle(own_row, index);
    ptx::copy_chunk_async(
        policy, tile.chunk_address(first_row + index, chunk * warp::kChunkElements<Element>),
        first + int64_t{row} * row_bytes, has_chunk && row != kNoRow);
  }
}

}  // namespace jax_attn::serving
