// The two ways in which the idle warps of the producer's warpgroup see to core/centring.h. The
// consumers have neither registers nor time to spare for it.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/centring.h"
#include "cuda/device/sm90/backward/storage.h"

namespace jax_attn::sm90 {

// Writes a copy of each held tile of keys less their sequence's centre, for the product that gives
// dQ. That product trails by a step, so the main loop loses nothing.
template <class Element, class Tiles>
class SubtractingWarp {
 public:
  using Storage = BackwardStorage<Element, Tiles>;
  static constexpr int kWarps = kSubtractingWarps<Tiles>;

  JAX_ATTN_DEVICE SubtractingWarp(const BackwardParams<Tiles>& params, Storage& shared, int index)
      : params_(params), shared_(shared), thread_(index * warp::kThreads + warp::lane()) {}

  JAX_ATTN_DEVICE void run() {
    uint32_t held_item = 0;
    for (uint32_t item = 0; shared_.queue.has(item); ++item) {
      const gpu::Task& task = shared_.queue[item];
      if (ptx::uniform(task.steps) > 0) {
        const uint4 centre = own_chunk_of_centre(task);
        shared_.early_pipeline.wait(held_item);
        shared_.held_pipeline.acquire(held_item);
        subtract(centre);
        ptx::fence_async_proxy();
        arrive_as_warp(shared_.held_pipeline.full(held_item));
        shared_.early_pipeline.release(held_item++);
      }
      shared_.queue.pop(item);
    }
  }

 private:
  static constexpr int kRowChunks = panels_for(Tiles::kHeadSize) * kPanelColumns / kChunkColumns;
  static constexpr int kRowsAtOnce = kWarps * warp::kThreads / kRowChunks;

  JAX_ATTN_DEVICE int column() const { return thread_ % kRowChunks * kChunkColumns; }

  JAX_ATTN_DEVICE uint4 own_chunk_of_centre(const gpu::Task& task) const {
    const CentredRow first(params_.problem, params_.buffers, task.sequence, task.head, 0);
    const Element* const centre = first.centre<Element>();
    if (!centre || column() >= params_.problem.head_size) return {};
    return warp::load_chunk<Element>(centre, column());
  }

  // Two chunks at a time are all that the registers hold.
  JAX_ATTN_DEVICE void subtract(uint4 centre) const {
    const auto write = [&](int row, uint4 keys) {
      const auto less = [](uint32_t pair, uint32_t other) {
        constexpr uint32_t kSigns = 0x80008000;
        return ptx::add_pairs<Element>(pair, other ^ kSigns);
      };
      const uint32_t words[] = {less(keys.x, centre.x), less(keys.y, centre.y),
                                less(keys.z, centre.z), less(keys.w, centre.w)};
      ptx::store_shared_words(shared_.centred_keys().chunk_address(row, column()), words);
    };
#pragma unroll 1
    for (int row = thread_ / kRowChunks; row < Tiles::kHeld; row += 2 * kRowsAtOnce) {
      const uint4 upper = shared_.held[0].read_chunk(row, column());
      const uint4 lower = shared_.held[0].read_chunk(row + kRowsAtOnce, column());
      write(row, upper);
      write(row + kRowsAtOnce, lower);
    }
  }

  const BackwardParams<Tiles>& params_;
  Storage& shared_;
  const uint32_t thread_;
};

// Sums the rows of dS, where queries have centres of their own or there is no room for a copy. The
// consumers write dS to shared memory for dQ, and there a query is a row.
template <class Element, class Tiles>
class RowSummingWarp {
 public:
  using Storage = BackwardStorage<Element, Tiles>;
  static constexpr int kWarps = kSummingWarps<Tiles>;

  JAX_ATTN_DEVICE RowSummingWarp(const BackwardParams<Tiles>& params, Storage& shared, int index)
      : params_(params), shared_(shared), index_(index) {}

  JAX_ATTN_DEVICE void run() {
    uint32_t step = 0;
    for (uint32_t item = 0; shared_.queue.has(item); ++item) {
      const gpu::Task& task = shared_.queue[item];
#pragma unroll 1
      for (const uint32_t end = step + ptx::uniform(task.steps); step != end; ++step) {
        shared_.pipeline.wait(step);
        const BackwardStep own = ptx::load_shared(&shared_.steps[shared_.pipeline.stage(step)]);
        shared_.pipeline.release(step);
        shared_.exchange.announce(step);
        shared_.exchange.await(step);
        if (float* const sums = params_.buffers.centring.row_sums) {
          add_row(shared_.d_scores[Exchange::buffer(step)],
                  sums + params_.problem.row_offset(task.sequence, own.head), own.place.first);
        }
      }
      shared_.queue.pop(item);
    }
  }

 private:
  // A load waits long behind the products' operands, so as many go at once as the registers hold.
  static constexpr int kLoads = 2;

  JAX_ATTN_DEVICE void add_row(const typename Storage::ScoreTile& tile, float* sums,
                               int first_query) const {
    static_assert(kWarps * warp::kThreads == Tiles::kStreamed, "a thread has one row");
    const int row = index_ * warp::kThreads + warp::lane();
    float chains[2] = {};
#pragma unroll 1
    for (int key = 0; key < Tiles::kHeld; key += kLoads * kChunkColumns) {
      uint4 chunks[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) chunks[i] = tile.read_chunk(row, key + i * kChunkColumns);
#pragma unroll
      for (const uint4& chunk : chunks) {
        const uint32_t words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
        for (int i = 0; i < kChunkColumns; ++i) chains[i % 2] += warp::unpack<Element>(words, i);
      }
    }
    if (first_query + row >= 0) ptx::reduce_add(sums + first_query + row, chains[0] + chains[1]);
  }

  const BackwardParams<Tiles>& params_;
  Storage& shared_;
  const int index_;
};

template <class Element, class Tiles>
using CentringWarp = std::conditional_t<Tiles::kCentresKeys, SubtractingWarp<Element, Tiles>,
                                        RowSummingWarp<Element, Tiles>>;

}  // namespace jax_attn::sm90
