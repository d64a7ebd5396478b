// The forward pass where all keys fit one tile. A block takes one tile of queries, in one step.
//
// This is bound by memory, and there is nothing to pipeline. Many small blocks keep loads in
// flight.
#pragma once

#include "cuda/device/sm80/few_keys/tiles.h"
#include "cuda/device/warp/forward_result.h"
#include "cuda/device/warp/online_softmax.h"

namespace jax_attn::sm80::few_keys {

template <class Element, class Tiles>
struct ForwardStorage {
  RowTile<Element, Tiles> queries;
  RowTile<Element, Tiles> keys;
  RowTile<Element, Tiles> values;

  // Keys that no query of the tile sees are left out, as a cache may have NaN there.
  JAX_ATTN_DEVICE void load(const ForwardParams& params, const gpu::Task& task) {
    const auto& [problem, buffers, sequences, query_tiles] = params;
    const Sequence& sequence = task.sequence;
    const auto seen = [&](const void* data, Layout layout) {
      auto rows = warp::input_rows<Element>(data, layout, sequence, Side::kKeys,
                                            problem.key_head(task.head));
      rows.rows = sequence.visibility.seen_by_any(Interval::of_size(task.first_row, Tiles::kSize));
      return rows;
    };
    start_load<Tiles>(queries, warp::input_rows<Element>(buffers.query, problem.query_layout(),
                                                         sequence, Side::kQueries, task.head)
                                   .from(task.first_row));
    start_load<Tiles>(keys, seen(buffers.key, problem.key_layout()));
    start_load<Tiles>(values, seen(buffers.value, problem.value_layout()));
    ptx::wait_for_copies();
    ptx::sync_block();
  }
};

// Neighbouring blocks take neighbouring heads, as memory has them.
template <class Tiles>
JAX_ATTN_DEVICE gpu::Task task_of_block(const ForwardParams& params) {
  const Problem& problem = params.problem;
  const uint32_t index = ptx::block_index(), tile = index / problem.query_heads;
  const Sequence sequence = params.sequences.at(problem, tile / params.query_tiles, Tiles::kSize);
  return {.sequence = sequence,
          .place = {},
          .head = int(index % problem.query_heads),
          .first_row = int(tile % params.query_tiles * Tiles::kSize),
          .steps = 1,
          .scale = problem.scale(sequence.batch)};
}

template <class Element, class Tiles>
JAX_ATTN_DEVICE void run_kernel(Forward<Element, Tiles>, const ForwardParams& params) {
  using Scores = typename Tiles::Scores;
  using Softmax = warp::SoftmaxFor<Element, Scores, Features>;
  const Problem& problem = params.problem;
  const gpu::Task task = task_of_block<Tiles>(params);
  if (!task.exists(Side::kQueries)) return;
  auto& shared = ptx::shared_storage<ForwardStorage<Element, Tiles>>();
  shared.load(params, task);

  const ScoreTile<Tiles> place{problem, task.sequence, task.head, task.first_row + warp_first_row(),
                               0};
  Softmax softmax(warp::remaining_scale<Features>(problem, task.scale).magnitude);
  warp::Accumulator<Tiles::kHeadSize> out[1];
  mma::clear(out);
  if (sees_any<Tiles>(place)) {
    Scores scores[1];
    take_logits<Tiles>(scores, shared.queries, shared.keys, place, task.scale);
    typename Softmax::Weights weights[1];
    softmax.absorb_first(scores[0], weights[0]);
    if (Features::has_dropout(problem)) weights[0].keep_only(place.template kept<Features>());
    mma::add_weighted_rows<mma::Arithmetic<Element>>(out, weights, shared.values);
  }
  warp::ForwardResult<Element>(problem, params.buffers, task, place.first_row, softmax)
      .store_output(out[0]);
}

}  // namespace jax_attn::sm80::few_keys
