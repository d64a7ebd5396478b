// The same rows of both arrays of SideMaps, in shared memory.
#pragma once

#include "cuda/device/sm90/config.h"
#include "cuda/device/tma/shared_tile.h"

namespace jax_attn::sm90 {

template <class Element, int kRows, class Tiles>
struct SideTiles {
  SharedTile<Element, kRows, Tiles::kHeadSize> for_scores;
  SharedTile<Element, kRows, Tiles::kValueSize> for_weights;

  JAX_ATTN_DEVICE void prefetch(const SideMaps& maps, Corner corner) const {
    for_scores.prefetch(maps.for_scores, corner);
    for_weights.prefetch(maps.for_weights, corner);
  }

  JAX_ATTN_DEVICE void load(const SideMaps& maps, Corner corner, ptx::Mbarrier& barrier) {
    for_scores.load(maps.for_scores, corner, barrier);
    for_weights.load(maps.for_weights, corner, barrier);
  }
};

}  // namespace jax_attn::sm90
