// What the backward pass reads of one side: queries with dO, or keys with values.
#pragma once

#include "core/buffers.h"
#include "cuda/device/mma/shared_tile.h"

namespace jax_attn::mma {

template <class Element>
struct SideRows {
  warp::GlobalRows<const Element> for_scores;
  warp::GlobalRows<const Element> for_weights;  // for their gradient, dP = dO V'

  JAX_ATTN_DEVICE static SideRows of(const Problem& problem, const BackwardBuffers& buffers,
                                     const Sequence& sequence, Side side, int query_head) {
    if (side == Side::kQueries) {
      return {warp::input_rows<Element>(buffers.query, problem.query_layout(), sequence, side,
                                        query_head),
              warp::input_rows<Element>(buffers.d_out, problem.out_layout(), sequence, side,
                                        query_head)};
    }
    const int head = problem.key_head(query_head);
    return {warp::input_rows<Element>(buffers.key, problem.key_layout(), sequence, side, head),
            warp::input_rows<Element>(buffers.value, problem.value_layout(), sequence, side, head)};
  }
};

template <class Element, int kRows, int kHeadSize, int kValueSize, int kRun = 2>
struct SideTiles {
  SharedTile<Element, kRows, kHeadSize, kRun> for_scores;
  SharedTile<Element, kRows, kValueSize, kRun> for_weights;

  template <int kThreads>
  struct Loader {
    JAX_ATTN_DEVICE explicit Loader(const SideRows<Element>& rows)
        : for_scores(rows.for_scores), for_weights(rows.for_weights) {}

    template <bool kRagged>
    JAX_ATTN_DEVICE void start(SideTiles& tiles, int first_row, int first_channel = 0) const {
      for_scores.template start<kRagged>(tiles.for_scores, first_row, first_channel);
      for_weights.template start<kRagged>(tiles.for_weights, first_row, first_channel);
    }

    LoaderOf<decltype(SideTiles::for_scores), kThreads> for_scores;
    LoaderOf<decltype(SideTiles::for_weights), kThreads> for_weights;
  };
};

}  // namespace jax_attn::mma
