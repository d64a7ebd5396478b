// The small kernels that fill a work list's tables.
//
// `Lanes` is a back end's thread identities and collectives. A warp has 32 lanes or 64.
#pragma once

#include <cstdint>

#include "core/coverage.h"
#include "gpu/work_list.h"

namespace jax_attn::gpu {

inline constexpr int kSummaryWarps = 8;
inline constexpr int kMaskWarps = 16;

// Tiles are sorted only among so many neighbours, whose keys and values can share L2.
inline constexpr int kOrderWindow = 256;

struct TableParams {
  Problem problem;
  WorkList work;
  TileShape shape;
  int streamed_tiles = 0;
  SegmentSummary* summaries = nullptr;  // of each entry's held tiles, then of its streamed ones
  SegmentSummary* word_summaries = nullptr;  // of the streamed tiles of each word, in long rows

  JAX_ATTN_INLINE int summaries_per_entry() const { return work.schedule.tiles + streamed_tiles; }
  JAX_ATTN_INLINE const SegmentSummary* held_summaries(int batch) const {
    return summaries + int64_t{batch} * summaries_per_entry();
  }
  JAX_ATTN_INLINE const SegmentSummary* streamed_summaries(int batch) const {
    return held_summaries(batch) + work.schedule.tiles;
  }
  JAX_ATTN_INLINE int windows() const { return ceil_div(work.schedule.tiles, kOrderWindow); }
};

template <class Lanes>
JAX_ATTN_DEVICE SegmentSummary over_warp(SegmentSummary summary) {
  for (int distance = Lanes::kCount / 2; distance > 0; distance /= 2) {
    const uint64_t low = Lanes::shuffle_xor(static_cast<uint32_t>(summary.signature), distance);
    const uint64_t high =
        Lanes::shuffle_xor(static_cast<uint32_t>(summary.signature >> 32), distance);
    summary = summary.with({Lanes::shuffle_xor(summary.lowest, distance),
                            Lanes::shuffle_xor(summary.highest, distance), high << 32 | low});
  }
  return summary;
}

// A warp takes one tile.
template <class Lanes>
JAX_ATTN_DEVICE void summarise_segments(const TableParams& params) {
  const Problem& problem = params.problem;
  const int64_t index = int64_t{Lanes::block()} * kSummaryWarps + Lanes::warp();
  const int batch = index / params.summaries_per_entry();
  if (batch >= problem.batch) return;
  const int tile = index % params.summaries_per_entry(), held_tiles = params.work.schedule.tiles;
  const bool is_held = tile < held_tiles;
  const Side side = is_held ? params.shape.side : other(params.shape.side);

  const Sequence sequence = problem.sequence(batch);
  const Tiling tiling{sequence.live(side), is_held ? params.shape.held : params.shape.streamed};
  Interval own = tiling.span(is_held ? tile : tile - held_tiles).intersect({0, tiling.length});
  own.begin += Lanes::lane();
  const SegmentSummary summary =
      over_warp<Lanes>(SegmentSummary::over(problem.segments(sequence, side), own, Lanes::kCount));
  if (Lanes::lane() == 0) params.summaries[index] = summary;
}

// A block of one warp takes the streamed tiles of one word.
template <class Lanes>
JAX_ATTN_DEVICE void summarise_words(const TableParams& params) {
  const int words = params.work.tables.row_words, batch = Lanes::block() / words;
  const int tile = Lanes::block() % words * kWordBits + Lanes::lane();
  const bool exists = Lanes::lane() < kWordBits && tile < params.streamed_tiles;
  const SegmentSummary summary =
      over_warp<Lanes>(exists ? params.streamed_summaries(batch)[tile] : SegmentSummary{});
  if (Lanes::lane() == 0) params.word_summaries[Lanes::block()] = summary;
}

// One row of the map: a held tile against all streamed ones.
struct MapRow {
  int batch;
  int head;
  HeldTile held;
  Tiling streamed;
  Interval tiles_in_band;
  SegmentSummary summary;  // of the held tile

  JAX_ATTN_DEVICE MapRow(const TableParams& params, int row) {
    const int held_tiles = params.work.schedule.tiles, plane = row / held_tiles,
              slot = row % held_tiles;
    batch = plane / params.work.tables.heads, head = plane % params.work.tables.heads;
    held =
        TileSlots{params.problem, params.shape.side, params.shape.held}.tile_at(batch, {0, slot});
    const Visibility band = held.sequence.with_rows(params.shape.side);
    streamed = {band.columns, params.shape.streamed};
    tiles_in_band = streamed.tiles_over(band.seen_by_any(held.rows));
    if (params.summaries) summary = params.held_summaries(batch)[slot];
  }

  // By the band, the segments and the blocks. A lane judges one of the word's tiles.
  template <class Lanes>
  JAX_ATTN_DEVICE MapWord judge(const TableParams& params, int word) const {
    const int tile = word * kWordBits + Lanes::lane();
    Coverage coverage{tiles_in_band.contains(tile), false};
    if (coverage.shown && params.summaries)
      coverage = summary.against(params.streamed_summaries(batch)[tile]);
    if (coverage.shown && params.problem.blocks) {
      const bool holds_queries = params.shape.side == Side::kQueries;
      const Interval columns = streamed.span(tile);
      coverage = coverage.both(block_coverage(params.problem.blocks, held.sequence, head,
                                              holds_queries ? held.rows : columns,
                                              holds_queries ? columns : held.rows));
    }
    return {static_cast<uint32_t>(Lanes::ballot(coverage.shown)),
            static_cast<uint32_t>(Lanes::ballot(coverage.shown && coverage.hidden))};
  }
};

// Without a fine mask, a block of one warp makes a whole row. Its lanes first judge whole words, so
// that the time follows the tiles that are visited, and not those that could be.
template <class Lanes>
JAX_ATTN_DEVICE void map_segments(const TableParams& params) {
  const DeviceTables& tables = params.work.tables;
  const MapRow row(params, Lanes::block());
  MapWord* const map = tables.map + int64_t{Lanes::block()} * tables.row_words;
  const Interval words{row.tiles_in_band.begin / kWordBits,
                       ceil_div(row.tiles_in_band.end, int{kWordBits})};
  int steps = 0, gap = words.begin;
  for (int first = words.begin; first < words.end; first += Lanes::kCount) {
    const int own = first + Lanes::lane();
    bool may_show = own < words.end;
    if (may_show && params.word_summaries)
      may_show =
          row.summary.against(params.word_summaries[int64_t{row.batch} * tables.row_words + own])
              .shown;
    for (auto left = Lanes::ballot(may_show); left != 0; left &= left - 1) {
      const int index = first + count_ones((left & -left) - 1);
      const MapWord word = row.judge<Lanes>(params, index);
      if (!word.visited) continue;
      if (Lanes::lane() == 0) {
        if (gap < index) map[gap] = map[index - 1] = MapWord::end_of_gap(index - gap);
        map[index] = word;
      }
      steps += count_ones(word.visited), gap = index + 1;
    }
  }
  if (Lanes::lane() != 0) return;
  if (gap < words.end) map[words.end - 1] = MapWord::end_of_gap(words.end - gap);
  tables.steps[Lanes::block()] = steps;
}

// Of one tile of scores. The lanes share out its queries.
template <class Lanes>
JAX_ATTN_DEVICE Coverage read_mask(const BitMask& mask, const Sequence& sequence, int head,
                                   Interval queries, Interval keys) {
  queries = queries.intersect(sequence.visibility.live_rows());
  Coverage own;
  for (int query = queries.begin + Lanes::lane(); query < queries.end; query += Lanes::kCount) {
    own = own.with_part(mask_coverage(mask, sequence, head, query, keys));
  }
  return {Lanes::any(own.shown), Lanes::any(own.hidden)};
}

struct MapStorage {
  MapWord found[kMaskWarps];
};

// With a fine mask, a block makes one word of the map. Its warps share out the reading of the mask
// under the tiles that the band and the segments leave.
template <class Lanes>
JAX_ATTN_DEVICE void map_mask(const TableParams& params, MapStorage& shared) {
  const BitMask& mask = params.problem.mask;
  const DeviceTables& tables = params.work.tables;
  const MapRow row(params, Lanes::block() / tables.row_words);
  const int index = Lanes::block() % tables.row_words, own_warp = Lanes::warp();
  MapWord word = row.judge<Lanes>(params, index), found{};
  for (int i = own_warp; i < kWordBits; i += kMaskWarps) {
    if (!(word.visited >> i & 1)) continue;
    const Interval rows = row.held.rows, columns = row.streamed.span(index * kWordBits + i);
    const Coverage read = params.shape.side == Side::kQueries
                              ? read_mask<Lanes>(mask, row.held.sequence, row.head, rows, columns)
                              : read_mask<Lanes>(mask, row.held.sequence, row.head, columns, rows);
    found.visited |= uint32_t{read.shown} << i;
    found.partial |= uint32_t{read.hidden} << i;
  }
  if (Lanes::lane() == 0) shared.found[own_warp] = found;
  Lanes::sync_block();
  word.visited = 0;
  for (const MapWord& part : shared.found) {
    word.visited |= part.visited;
    word.partial |= part.partial;
  }
  if (Lanes::thread() == 0)
    tables.map[Lanes::block()] = word.visited ? word : MapWord::end_of_gap(1);
}

struct OrderStorage {
  int steps[kOrderWindow];
};

// A block sorts one window of one plane's slots, longest first. A thread takes one slot.
template <class Lanes>
JAX_ATTN_DEVICE void order_tiles(const TableParams& params, OrderStorage& shared) {
  const DeviceTables& tables = params.work.tables;
  const TileSlots slots{params.problem, params.shape.side, params.shape.held};
  const int plane = Lanes::block() / params.windows(), batch = plane / tables.heads;
  const int first_slot = Lanes::block() % params.windows() * kOrderWindow;
  const int size = lesser(kOrderWindow, params.work.schedule.tiles - first_slot);
  const int64_t first_row = int64_t{plane} * params.work.schedule.tiles + first_slot;
  const int own = Lanes::thread();

  TilePlace place{};
  int steps = 0;
  if (own < size) {
    place = slots.place_of(batch, first_slot + own);
    if (params.problem.has_fine_mask()) {
      const MapWord* const words = tables.map + (first_row + own) * tables.row_words;
      for (int i = 0; i < tables.row_words; ++i) steps += count_ones(words[i].visited);
      tables.steps[first_row + own] = steps;
    } else if (tables.map) {
      steps = tables.steps[first_row + own];
    } else {
      const HeldTile held = slots.tile_at(batch, place);
      const Interval seen = held.sequence.with_rows(slots.side).seen_by_any(held.rows);
      steps = ceil_div(seen.size(), params.shape.streamed);
    }
    shared.steps[own] = steps;
  }
  Lanes::sync_block();
  if (own >= size) return;

  int rank = 0;
  for (int i = 0; i < size; ++i)
    rank += shared.steps[i] > steps || (shared.steps[i] == steps && i < own);
  tables.order[first_row + rank] = place;
}

}  // namespace jax_attn::gpu
