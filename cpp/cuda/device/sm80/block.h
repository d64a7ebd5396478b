// The frame of a portable kernel: a block takes one held tile, and streams the other side past it.
#pragma once

#include "cuda/device/mma/products.h"
#include "cuda/device/scores/score_tile.h"
#include "cuda/device/sm80/config.h"

namespace jax_attn::sm80 {

using warp::input_rows;

template <int kThreads, class Tile, class Source>
JAX_ATTN_DEVICE void start_held_load(Tile& tile, const Source& source, int first_row) {
  with_raggedness(first_row < 0, [&](auto is_ragged) {
    LoaderOf<Tile, kThreads>(source).template start<decltype(is_ragged)::value>(tile, first_row);
  });
}

// Calls `load(step, stage, is ragged)` and, once that has landed, `compute(step, stage, is_first)`.
// Copies that were started before land with the first step's.
template <class Tiles, class Load, class Compute>
JAX_ATTN_DEVICE void for_each_step(const gpu::WorkList& work, const gpu::Task& task, int head,
                                   Load load, Compute compute) {
  gpu::TileStream stream = work.stream<true>(task, Tiles::shape(), head);
  const int steps = Tiles::kSplitsTail ? task.steps : work.steps<true>(task, head, stream);
  if (steps == 0) return;
  // A tile of the bias is ragged if either side's is.
  const int first_row = Tiles::kStagesBias ? task.first_row : 0;
  gpu::Step next;
  const auto load_next = [&](int stage) {
    next = stream.take_last();
    if (Tiles::Features::is_partial(false)) next.partial = true;
    with_raggedness((next.first | first_row) < 0,
                    [&](auto is_ragged) { load(next, stage, is_ragged); });
  };
  load_next(0);
#pragma unroll 1
  for (int index = 0; index < steps; ++index) {
    const gpu::Step step = next;
    const int stage = index % Tiles::kStages;
    ptx::wait_for_copies();
    ptx::sync_block();
    if (Tiles::kStages == 2 && index + 1 < steps) load_next(1 - stage);
    compute(step, stage, index == 0);
    if (Tiles::kStages == 1 && index + 1 < steps) {
      ptx::sync_block();
      load_next(0);
    }
  }
}

// A warp's rows, and what they see of the streamed side.
template <class Tiles>
class WarpRows {
 public:
  using ScoreTile = warp::ScoreTile<typename Tiles::Scores, Tiles::kSide>;

  JAX_ATTN_DEVICE WarpRows(const Problem& problem, const gpu::Task& task)
      : problem_(problem),
        task_(task),
        first_in_tile_(warp::index() % Tiles::kRowWarps * Tiles::kWarpRows) {
    const Visibility band = task.sequence.with_rows(Tiles::kSide);
    // Rows before the first live one are never stored, and need no mask unless they add to dQ.
    Interval rows = Interval::of_size(first(0), Tiles::kWarpRows);
    if (!Tiles::kSumsQueries) rows = rows.intersect(band.live_rows());
    seen_by_any_ = band.seen_by_any(rows);
    seen_by_all_ = band.seen_by_all(rows);
  }

  JAX_ATTN_DEVICE int first_in_tile(int fragment = 0) const {
    return first_in_tile_ + fragment * warp::kRows;
  }
  JAX_ATTN_DEVICE int first(int fragment) const {
    return task_.first_row + first_in_tile(fragment);
  }

  JAX_ATTN_DEVICE bool see_nothing_of(gpu::Step step) const {
    return seen_by_any_.intersect(span(step)).empty();
  }

  JAX_ATTN_DEVICE bool see_all_of(gpu::Step step) const {
    return seen_by_all_.contains(span(step));
  }

  JAX_ATTN_DEVICE ScoreTile tile(int fragment, int head, gpu::Step step) const {
    return {problem_, task_.sequence, head, first(fragment), step.first};
  }

 private:
  JAX_ATTN_DEVICE static Interval span(gpu::Step step) {
    return Interval::of_size(step.first, Tiles::kStreamed);
  }

  const Problem& problem_;
  const gpu::Task& task_;
  const int first_in_tile_;
  Interval seen_by_any_;
  Interval seen_by_all_;
};

// The task stays in shared memory, and is read where it is needed, which spares the registers.
template <class Tiles, class Block, class Params>
JAX_ATTN_DEVICE void run_block(const Params& params) {
  using Storage = typename Block::Storage;
  static_assert(sizeof(Storage) <= Tiles::kSharedBytes, "the tiles must fit their GPUs");
  Storage& shared = ptx::shared_storage<Storage>();
  if (ptx::thread_index() == 0) {
    const gpu::WorkList& work = params.work;
    const int index = ptx::block_index();
    shared.task = Tiles::kSplitsTail
                      ? work.task_or_part<true>(params.problem, Tiles::shape(), index)
                      : work.task<true>(params.problem, Tiles::shape(), index);
  }
  ptx::sync_block();
  if (shared.task.exists(Tiles::kSide)) Block(params, shared).run();
}

}  // namespace jax_attn::sm80
