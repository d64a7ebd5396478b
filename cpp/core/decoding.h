// Attention of few queries to many keys, where the time goes into reading the keys and values.
//
// The query heads of a group read the same keys, so all their queries become the rows of one
// matrix, token by token. A job is one tile of those rows, for every key head of one batch entry.
#pragma once

#include <cstdint>

#include "core/partial_results.h"
#include "core/portability.h"
#include "core/problem.h"
#include "core/score_hook.h"

namespace jax_attn {

inline constexpr int kMaxDecodingQueries = 16;

// These tiles begin at multiples of their size, so that each lies within one page.
inline constexpr int kKeyTile = Pages::kSizeMultiple;

// Rows are counted in 32 bits, and those of an entry's last job are rounded up.
JAX_ATTN_INLINE bool has_countable_rows(const Problem& problem) {
  return double(problem.batch) * problem.queries * problem.query_heads <= kMaxPosition / 2;
}

// A paged call that no serving kernel has taken may have any number of queries. Where a job is
// split depends on the device and on the rest of the batch, which `reproducible` rules out.
JAX_ATTN_INLINE bool suits_decoding(const Problem& problem) {
  return problem.pages || (problem.queries <= kMaxDecodingQueries && !problem.is_packed() &&
                           !problem.reproducible && has_countable_rows(problem));
}

struct KeyTile {
  int first;           // its position
  int64_t stored_row;  // where that lies among all tokens of the arrays
};

struct Job {
  Sequence sequence;
  Interval rows;
  int live_rows;     // the first so many; the others lie past the query length
  Interval queries;  // that the live rows stand for
  Interval keys;     // that any of those has in its band
  int tiles;         // that it visits
  const int* list;   // of those, or null if they are all that overlap `keys`

  JAX_ATTN_INLINE Interval tiles_in_band() const {
    return keys.empty() ? Interval{}
                        : Interval{keys.begin / kKeyTile, ceil_div(keys.end, int{kKeyTile})};
  }

  // The keys that no live row needs to test.
  JAX_ATTN_INLINE Interval unmasked(const Problem& problem) const {
    return problem.has_pattern() ? Interval{} : sequence.visibility.seen_by_all(queries);
  }

  JAX_ATTN_INLINE int first_key(int step) const {
    return (list ? list[step] : keys.begin / kKeyTile + step) * kKeyTile;
  }

  // The one word that `locate` needs from memory, apart so that it can be asked for a step ahead.
  JAX_ATTN_INLINE int look_up(const Problem& problem, int step) const {
    if (list) return list[step];
    const int tile = keys.begin / kKeyTile + step;
    return problem.pages ? problem.pages.id_at(sequence.batch, tile * kKeyTile) : tile;
  }

  JAX_ATTN_INLINE KeyTile locate(const Problem& problem, int step, int looked_up) const {
    const int first = (problem.pages ? keys.begin / kKeyTile + step : looked_up) * kKeyTile;
    const int row = problem.pages ? problem.pages.row_of(looked_up, first) : first;
    return {first, int64_t{sequence.key_entry} * problem.stored_keys() + row};
  }
};

// One query of one head. Its questions about a tile of keys are answered with a bit for each.
struct GroupRow {
  int query;
  int head;

  JAX_ATTN_INLINE ResultRow result(const Job& job) const {
    return {job.sequence.batch, query, head};
  }

  JAX_ATTN_DEVICE uint32_t visible(const Problem& problem, const Job& job, int first_key) const {
    const Interval seen = job.sequence.visibility.seen_by(query).relative_to(first_key);
    uint32_t bits = bits_in<kKeyTile>(seen);
    ScoreHook<Patterned>::visible(Keys{problem, job.sequence, query, head, first_key}, bits);
    return bits;
  }

  JAX_ATTN_INLINE uint32_t kept_by_dropout(const Problem& problem, const Job& job, int first_key,
                                           uint32_t visible) const {
    const uint32_t own = problem.dropout_words(job.sequence, head, Side::kQueries)[query];
    const uint32_t* const words = problem.dropout_words(job.sequence, head, Side::kKeys);
    return those_of(visible,
                    [&](int key) { return problem.dropout.keeps(own, words[first_key + key]); });
  }

  // Of the element for key 0.
  JAX_ATTN_INLINE int64_t bias_offset(const Problem& problem, const Job& job) const {
    const Broadcast& shape = problem.bias.shape;
    return shape.plane_offset(job.sequence.batch, head) + int64_t{query} * shape.row_stride();
  }

 private:
  // The row against one tile of keys, as the score hook's masks ask for it.
  struct Keys {
    const Problem& problem;
    const Sequence& sequence;
    int query;
    int head;
    int first_key;

    JAX_ATTN_INLINE void keep_own_segment(uint32_t& bits) const {
      const int32_t own = problem.segments(sequence, Side::kQueries)[query];
      const int32_t* const ids = problem.segments(sequence, Side::kKeys) + first_key;
      bits = those_of(bits, [&](int key) { return ids[key] == own; });
    }

    JAX_ATTN_INLINE void keep_unmasked(uint32_t& bits) const {
      bits &= problem.mask.first_row(sequence.batch, head).down(query).from(first_key);
    }
  };

  template <class Test>
  JAX_ATTN_INLINE static uint32_t those_of(uint32_t candidates, Test test) {
    uint32_t bits = 0;
    JAX_ATTN_NO_UNROLL
    for (int key = 0; key < kKeyTile; ++key) {
      if (candidates >> key & 1 && test(key)) bits |= 1u << key;
    }
    return bits;
  }
};

struct Jobs {
  int group;
  int rows;  // of a job, unless it is an entry's last
  int per_entry;
  int count;

  // With a mask or segment ids, the tiles of each job that hold anything visible.
  int list_size = 0;
  int* tile_counts = nullptr;
  int* tile_lists = nullptr;

  JAX_ATTN_INLINE static Jobs of(const Problem& problem, int most_rows) {
    const int all_rows = problem.queries * problem.group_size();
    const int per_entry = ceil_div(all_rows, most_rows);
    return {problem.group_size(), lesser(all_rows, most_rows), per_entry, problem.batch * per_entry,
            problem.has_pattern() ? ceil_div(problem.keys, kKeyTile) : 0};
  }

  JAX_ATTN_INLINE int entry_of(int index) const {
    return per_entry == 1 ? index : index / per_entry;  // spares a GPU the division
  }

  JAX_ATTN_INLINE Interval rows_of(const Problem& problem, int index) const {
    return Interval::of_size((index - entry_of(index) * per_entry) * rows, rows)
        .intersect({0, problem.queries * group});
  }

  JAX_ATTN_INLINE GroupRow row(int key_head, int index) const {
    return {index / group, key_head * group + index % group};
  }

  // As if there were no pattern.
  JAX_ATTN_INLINE Job in_band(const Problem& problem, int index) const {
    Job job{problem.sequence(entry_of(index)), rows_of(problem, index), 0, {}, {}, 0, nullptr};
    const Visibility& band = job.sequence.visibility;
    const Interval live = job.rows.intersect({0, band.rows * group});
    job.live_rows = live.size();
    if (per_entry == 1) {
      job.queries = band.live_rows();
    } else if (!live.empty()) {
      job.queries = {live.begin / group, ceil_div(live.end, group)};
    }
    job.keys = band.seen_by_any(job.queries);
    job.tiles = job.tiles_in_band().size();
    return job;
  }

  JAX_ATTN_INLINE Job at(const Problem& problem, int index) const {
    Job job = in_band(problem, index);
    if (tile_lists) job.tiles = tile_counts[index], job.list = list_of(index);
    return job;
  }

  JAX_ATTN_INLINE int* list_of(int index) const { return tile_lists + int64_t{index} * list_size; }
};

// Whether a tile belongs on the job's list. One list serves all heads.
JAX_ATTN_DEVICE bool shows_anything(const Problem& problem, const Job& job, int tile) {
  const int heads = problem.mask ? problem.mask.shape.heads : 1;
  for (int query = job.queries.begin; query < job.queries.end; ++query) {
    for (int head = 0; head < heads; ++head) {
      if (GroupRow{query, head}.visible(problem, job, tile * kKeyTile)) return true;
    }
  }
  return false;
}

}  // namespace jax_attn
