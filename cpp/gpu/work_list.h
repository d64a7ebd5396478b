// The held tiles of one launch, in the order in which blocks take them, and what each one visits.
#pragma once

#include <cstdint>

#include "core/problem.h"
#include "core/schedule.h"
#include "core/slots.h"
#include "core/tail_split.h"
#include "gpu/tile_stream.h"

namespace jax_attn::gpu {

struct TileShape {
  Side side;  // that is held
  int held;
  int streamed;
};

// One held tile, for `heads_per_item` query heads from `head`.
struct Task {
  Sequence sequence;
  TilePlace place;
  int head;
  int first_row;
  int steps;  // of all its heads
  float scale;
  int first_partial_row = -1;  // if it has only a part of the streamed side

  JAX_ATTN_INLINE bool is_part() const { return first_partial_row >= 0; }
  JAX_ATTN_INLINE bool exists(Side side) const { return first_row < sequence.extent(side).size(); }
};

// What is worked out on the device, for patterns and for packed sequences. Each table has a row for
// each slot of each plane; there is one plane along an axis on which nothing differs.
struct DeviceTables {
  int batch = 0;
  int heads = 0;
  int row_words = 0;
  MapWord* map = nullptr;      // with a pattern
  int* steps = nullptr;        // that the map's row visits
  TilePlace* order = nullptr;  // longest first

  JAX_ATTN_INLINE int64_t plane(int batch_index, int head) const {
    return int64_t{batch > 1 ? batch_index : 0} * heads + (heads > 1 ? head : 0);
  }
};

// How a kernel wants its streamed tiles where no map decides it.
enum class Anchor {
  kBand,      // the fewest that cover the band
  kSequence,  // those of the sequence's Tiling, as every held tile has them
};

struct WorkList {
  Schedule schedule;
  int heads_per_item;
  Anchor anchor;
  DeviceTables tables;
  TailSplit tail = {};  // only without tables, and with one head an item

  JAX_ATTN_INLINE int size() const { return schedule.size() - tail.items + tail.all_parts(); }

  // `shape` is a constant of the kernel, and so is not a member. `kMayHaveMap` likewise.
  template <bool kMayHaveMap>
  JAX_ATTN_INLINE Task task(const Problem& problem, TileShape shape, int index) const {
    return task<kMayHaveMap>(problem, shape, schedule[index]);
  }

  template <bool kMayHaveMap>
  JAX_ATTN_INLINE Task task(const Problem& problem, TileShape shape, WorkItem item) const {
    const int head = item.head * heads_per_item;
    const TilePlace place =
        tables.order ? tables.order[row(item.batch, head, item.tile)] : TilePlace{0, item.tile};
    const HeldTile tile = TileSlots{problem, shape.side, shape.held}.tile_at(item.batch, place);
    Task task{tile.sequence, place, head, tile.rows.begin, 0, problem.scale(item.batch)};
    if (kMayHaveMap && tables.map) {
      JAX_ATTN_NO_UNROLL
      for (int i = 0; i < heads_per_item; ++i) {
        task.steps += tables.steps[row(item.batch, head + i, place.tile)];
      }
    } else {
      task.steps = heads_per_item * stream<false>(task, shape, head).candidates();
    }
    return task;
  }

  // For a kernel that can write partial results. A part ends the streamed side early and takes
  // fewer steps, so a kernel that streams from the end need not know.
  template <bool kMayHaveMap>
  JAX_ATTN_INLINE Task task_or_part(const Problem& problem, TileShape shape, int index) const {
    const uint32_t within_tail = index - tail.first_item;
    const bool is_part = within_tail < uint32_t(tail.all_parts());
    Task own = task<kMayHaveMap>(problem, shape,
                                 is_part ? tail.first_item + within_tail % tail.items : index);
    if (!is_part) return own;
    const Interval steps = tail.steps_of(within_tail / tail.items, own.steps);
    if (!steps.empty()) {
      const int last = stream<false>(own, shape, own.head).take_last().first;
      Visibility& band = own.sequence.visibility;
      (shape.side == Side::kQueries ? band.columns : band.rows) =
          last + (1 - steps.begin) * shape.streamed;
    }
    own.steps = steps.size();
    own.first_partial_row = within_tail * shape.held;
    return own;
  }

  template <bool kMayHaveMap>
  JAX_ATTN_INLINE TileStream stream(const Task& task, TileShape shape, int head) const {
    const Visibility visibility = task.sequence.with_rows(shape.side);
    const Interval seen = visibility.seen_by_any(Interval::of_size(task.first_row, shape.held));
    if (anchor == Anchor::kBand) return TileStream::covering(seen, shape.streamed);
    const MapWord* const map =
        kMayHaveMap && tables.map
            ? tables.map + row(task.sequence.batch, head, task.place.tile) * tables.row_words
            : nullptr;
    return TileStream::within({visibility.columns, shape.streamed}, seen, map);
  }

  // Of one of the task's heads, whose stream has not begun.
  template <bool kMayHaveMap>
  JAX_ATTN_INLINE int steps(const Task& task, int head, const TileStream& stream) const {
    if (!kMayHaveMap || !tables.map) return stream.candidates();
    return tables.steps[row(task.sequence.batch, head, task.place.tile)];
  }

  JAX_ATTN_INLINE int64_t row(int batch, int head, int slot) const {
    return tables.plane(batch, head) * schedule.tiles + slot;
  }
};

// The work of a persistent kernel. A block starts with the item of its own index, and claims the
// others in the list's order.
struct WorkSource {
  WorkList list;
  int* claimed;  // zero at launch; null when every item has a block of its own
};

}  // namespace jax_attn::gpu
