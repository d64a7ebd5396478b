// What the two passes share: how a tile is loaded, and a warp's logits.
#pragma once

#include "cuda/device/few_keys/logits.h"
#include "cuda/device/mma/products.h"
#include "cuda/device/sm80/few_keys/config.h"

namespace jax_attn::sm80::few_keys {

template <class Element, class Tiles>
using RowTile = mma::SharedTile<Element, Tiles::kSize, Tiles::kHeadSize>;

template <class Tiles>
using ScoreTile = warp::ScoreTile<typename Tiles::Scores, Side::kQueries>;

// Tiles begin with their sequence, and rows past its length become zeros.
template <class Tiles, class Element>
JAX_ATTN_DEVICE void start_load(RowTile<Element, Tiles>& tile,
                                const warp::GlobalRows<const Element>& source) {
  tile.template gather<Tiles::kThreads, /*kUnrolled=*/true>(
      ptx::cache_policy(/*evicts_first=*/false), source.rows, source.columns.end,
      [&](int row) { return source.at(row, 0); });
}

// Within a tile: its queries where the warp takes scores, and its keys where it sums over queries.
JAX_ATTN_DEVICE int warp_first_row() { return warp::index() * warp::kRows; }

// A warp that sees nothing must not go on, as a ScoreTile needs a live query and a live key.
template <class Tiles>
JAX_ATTN_DEVICE bool sees_any(const ScoreTile<Tiles>& place) {
  const Interval rows = Interval::of_size(place.first_row, warp::kRows);
  return !place.sequence.visibility.seen_by_any(rows).empty();
}

// Returns which are visible.
template <class Tiles, class Element>
JAX_ATTN_DEVICE warp::ElementBits take_logits(typename Tiles::Scores (&scores)[1],
                                              const RowTile<Element, Tiles>& queries,
                                              const RowTile<Element, Tiles>& keys,
                                              const ScoreTile<Tiles>& place, float scale) {
  const Problem& problem = place.problem;
  const warp::ElementBits visible = place.template visible<Features>(problem.has_pattern());
  mma::clear(scores);
  mma::add_scores<mma::Arithmetic<Element>>(scores, queries, warp_first_row(), keys);
  make_logits(scores[0], place, visible, scale);
  return visible;
}

}  // namespace jax_attn::sm80::few_keys
