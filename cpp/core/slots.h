// Numbers the tiles of one side of a batch entry, without knowing the lengths of its sequences.
#pragma once

#include "core/portability.h"
#include "core/problem.h"
#include "core/tiling.h"

namespace jax_attn {

struct TilePlace {
  int sequence;  // within the entry
  int tile;      // within the sequence
};

// A tile of one sequence. Past the live ones come those that only cover padding.
struct HeldTile {
  Sequence sequence;
  TilePlace place;
  Interval rows;

  // A slot may be spare, and then its tile lies past the end of the sequence.
  JAX_ATTN_INLINE bool exists(Side side) const { return rows.begin < sequence.extent(side).size(); }
};

// The tiles of packed sequence i take the slots from begin / tile size + i. That leaves each enough
// room, and needs no prefix sum over the lengths.
struct TileSlots {
  const Problem& problem;
  Side side;
  int tile_size;

  JAX_ATTN_INLINE int count() const {
    if (problem.is_packed())
      return problem.length(side) / tile_size + problem.sequences_per_entry();
    const bool has_lengths = side == Side::kQueries ? problem.query_lengths : problem.key_lengths;
    return tiles_to_cover(problem.length(side), tile_size, has_lengths);
  }

  // The slots that can hold live tiles are the first so many.
  JAX_ATTN_INLINE int live_count() const {
    return problem.is_packed() ? count() : ceil_div(problem.length(side), tile_size);
  }

  JAX_ATTN_INLINE int first_of(int sequence_begin, int sequence_index) const {
    return sequence_begin / tile_size + sequence_index;
  }

  JAX_ATTN_INLINE TilePlace place_of(int batch, int slot) const {
    int low = 0, low_slot = 0;
    for (int high = problem.sequences_per_entry(); high - low > 1;) {
      const int middle = low + (high - low) / 2;
      const int first = first_of(problem.sequence_begin(side, batch, middle), middle);
      if (first <= slot) {
        low = middle, low_slot = first;
      } else {
        high = middle;
      }
    }
    return {low, slot - low_slot};
  }

  JAX_ATTN_INLINE HeldTile tile_at(int batch, TilePlace place) const {
    const Sequence sequence = problem.sequence(batch, place.sequence);
    return {sequence, place, Tiling{sequence.live(side), tile_size}.span(place.tile)};
  }

  JAX_ATTN_INLINE HeldTile tile_in(int batch, int slot) const {
    return tile_at(batch, place_of(batch, slot));
  }
};

// Numbers small groups of rows, for scratch data that is kept in the order of a kernel's tiles.
//
// Like tiles, groups are laid from the end of a sequence's live rows. A sequence is padded to whole
// groups and not to whole tiles, so that many short or empty ones cost next to nothing. The groups
// of a ragged tile that lie before its sequence do not exist, and must not be touched.
template <int kRowsT, int kPlanesT = 1>
struct RowGroups {
  static constexpr int kRows = kRowsT;
  static constexpr int kPlanes = kPlanesT;  // of one head of one entry, each with all its groups

  int per_plane;

  JAX_ATTN_INLINE static int64_t in_plane(const Problem& problem, Side side) {
    return (problem.length(side) + int64_t{problem.sequences_per_entry()} * (kRows - 1)) / kRows;
  }

  // Of the sequence that begins at this position, and is the entry's `index`-th.
  JAX_ATTN_INLINE int first_of(int plane, int begin, int index) const {
    return plane * per_plane + static_cast<int>((begin + uint64_t(index) * (kRows - 1)) / kRows);
  }

  JAX_ATTN_INLINE int first_of_queries(const Problem& problem, const Sequence& sequence, int index,
                                       int head) const {
    const int plane = (sequence.batch * problem.query_heads + head) * kPlanes;
    return first_of(plane, sequence.queries.begin, index);
  }

  // Counted from the sequence's first: the group that begins at this row. It may be negative.
  JAX_ATTN_INLINE static int from(int row) {
    static_assert((kRows & (kRows - 1)) == 0, "a power of two");
    return ((row + kRows - 1) & -kRows) / kRows;
  }
};

}  // namespace jax_attn
