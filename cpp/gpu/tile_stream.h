// The tiles that stream past one held tile: those in its band, less those that a map leaves out.
#pragma once

#include <cstdint>

#include "core/portability.h"
#include "core/score_operands.h"
#include "core/tiling.h"

namespace jax_attn::gpu {

// What segment ids and a mask leave of 32 neighbouring tiles, one bit each.
//
// Of a gap of words that visit nothing, only the two ends need be written. They say how far it is
// to the other end, so that neither planning nor streaming takes time for what lies between.
struct alignas(8) MapWord {
  uint32_t visited;
  uint32_t partial;  // visited, and its elements must be tested

  JAX_ATTN_INLINE static MapWord end_of_gap(uint32_t words) { return {0, words - 1}; }

  // For a word whose other tiles have been passed: the tiles beyond it that can be skipped too.
  JAX_ATTN_INLINE uint32_t skipped_tiles() const { return visited ? 0 : partial * kWordBits; }
};

struct alignas(8) Step {
  int first;  // position
  int partial;
};

// The caller takes exactly as many steps as there are, all from the same end.
class TileStream {
 public:
  // The fewest tiles that cover `positions`.
  JAX_ATTN_INLINE static TileStream covering(Interval positions, int tile_size) {
    const Tiling tiling{positions.size(), tile_size};
    return {positions.begin + tiling.start(0), {0, tiling.count()}, tile_size, nullptr};
  }

  // The tiles of `tiling` that overlap `positions`, and that `map`, if there is one, visits.
  JAX_ATTN_INLINE static TileStream within(Tiling tiling, Interval positions, const MapWord* map) {
    return {tiling.start(0), tiling.tiles_over(positions), tiling.tile_size, map};
  }

  // The number of steps, unless there is a map.
  JAX_ATTN_INLINE int candidates() const { return tiles_.size(); }

  // Likewise without a map.
  JAX_ATTN_INLINE void keep_last(int steps) { tiles_.begin = tiles_.end - steps; }

  JAX_ATTN_INLINE Step take_first() {
    const int tile = map_ ? visited_from(tiles_.begin) : tiles_.begin;
    tiles_.begin = tile + 1;
    return step_at(tile);
  }

  JAX_ATTN_INLINE Step take_last() {
    tiles_.end = map_ ? visited_up_to(tiles_.end - 1) : tiles_.end - 1;
    return step_at(tiles_.end);
  }

 private:
  JAX_ATTN_INLINE TileStream(int origin, Interval tiles, int tile_size, const MapWord* map)
      : origin_(origin), tiles_(tiles), tile_size_(tile_size), map_(map) {}

  JAX_ATTN_INLINE Step step_at(uint32_t tile) const {
    const uint32_t partial = map_ ? map_[tile / kWordBits].partial >> tile % kWordBits & 1 : 0;
    return {origin_ + static_cast<int>(tile) * tile_size_, static_cast<int>(partial)};
  }

  JAX_ATTN_INLINE int visited_from(uint32_t tile) const {
    for (;;) {
      const MapWord word = map_[tile / kWordBits];
      const uint32_t bits = word.visited >> tile % kWordBits;
      if (bits) return tile + kWordBits - 1 - leading_zeros(bits & -bits);
      tile += kWordBits - tile % kWordBits + word.skipped_tiles();
    }
  }

  JAX_ATTN_INLINE int visited_up_to(uint32_t tile) const {
    for (;;) {
      const MapWord word = map_[tile / kWordBits];
      const uint32_t bits = word.visited << (kWordBits - 1 - tile % kWordBits);
      if (bits) return tile - leading_zeros(bits);
      tile -= tile % kWordBits + 1 + word.skipped_tiles();
    }
  }

  int origin_;  // of tile 0
  Interval tiles_;
  int tile_size_;
  const MapWord* map_;
};

}  // namespace jax_attn::gpu
