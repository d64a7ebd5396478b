// A call as the serving kernels see it: a list of requests, which are cut into tasks.
//
// A request is the new tokens of one sequence, or a run of padding. The query heads of a GQA group
// read the same keys, so for each key head they all become rows of one matrix, token by token.
#pragma once

#include <climits>
#include <cstdint>

#include "core/partial_results.h"
#include "core/problem.h"

namespace jax_attn {

// What no other kernel takes.
JAX_ATTN_INLINE bool needs_serving(const Problem& problem) {
  return problem.features & (kCacheFeatures | kDraftMask);
}

// These kernels number the rows of a cache in 32 bits.
JAX_ATTN_INLINE bool has_countable_cache(const Problem& problem) {
  return double(problem.key_batch) * problem.stored_keys() * problem.key_heads <= INT_MAX;
}

struct Request {
  int entry;                    // of the batch
  int sequence;                 // its row in the page table, the lengths and the draft mask
  int pool;                     // that has its keys
  int first_query;              // among the entry's
  Visibility band;              // padding has no columns
  int first_drafted = INT_MAX;  // the key from which on a draft mask decides

  // Of one entry of the batch: its sequences, and the padding around them.
  JAX_ATTN_INLINE static int per_entry(const Problem& problem) {
    return problem.is_packed() ? problem.sequences_per_entry() : problem.query_lengths ? 2 : 1;
  }

  JAX_ATTN_INLINE static int count(const Problem& problem) {
    return problem.batch * per_entry(problem);
  }

  JAX_ATTN_INLINE static Request at(const Problem& problem, uint32_t index) {
    const int entry = index / per_entry(problem), place = index % per_entry(problem);
    Request own =
        problem.is_packed() ? ragged(problem, entry, place) : padded(problem, entry, place);
    if (problem.draft) own.apply_draft(problem.draft);
    return own;
  }

  JAX_ATTN_INLINE int rows(const Problem& problem) const { return band.rows * problem.group.value; }

  JAX_ATTN_INLINE static Interval queries_of(const Problem& problem, Interval rows) {
    return {problem.group.divide(rows.begin),
            problem.group.divide(rows.end + problem.group.value - 1)};
  }

  // That any of these rows has in its band.
  JAX_ATTN_INLINE Interval keys_of(const Problem& problem, Interval rows) const {
    const Interval keys = band.seen_by_any(queries_of(problem, rows));
    return keys.empty() ? Interval{} : keys;
  }

  JAX_ATTN_INLINE ResultRow result(const Problem& problem, int key_head, int row) const {
    const int query = problem.group.divide(row);
    return {entry, first_query + query, (key_head - query) * problem.group.value + row};
  }

 private:
  JAX_ATTN_INLINE static Request padding(int entry, Interval queries) {
    return {entry, 0, 0, queries.begin, {queries.size(), 0, 0, 0}};
  }

  JAX_ATTN_INLINE static Request padded(const Problem& problem, int entry, int place) {
    const Sequence own =
        problem.padded_sequence(entry, problem.lower_edge(entry), problem.upper_edge(entry));
    if (place == 1) return padding(entry, {own.visibility.rows, problem.queries});
    return {entry, entry, own.key_entry, 0, own.visibility};
  }

  // The band is aligned bottom-right: a sequence's queries are its last tokens.
  JAX_ATTN_INLINE static Request ragged(const Problem& problem, int entry, int place) {
    const Interval queries = problem.packed_extent(Side::kQueries, entry, place);
    if (place == 0 || place == problem.boundaries) return padding(entry, queries);
    const int sequence = entry * (problem.boundaries - 1) + place - 1;
    const int keys = clamp(problem.key_lengths[sequence], 0, problem.keys);
    const auto shifted = [&](int64_t edge) {
      return int(clamp<int64_t>(edge + keys - queries.size(), -problem.queries, problem.keys));
    };
    const Visibility band{queries.size(), keys, shifted(problem.lower_edge(entry)),
                          shifted(problem.upper_edge(entry))};
    return {entry, sequence, problem.key_entry(entry), queries.begin, band};
  }

  // A sequence that has more new tokens than the mask has rows is a prompt, and causal.
  JAX_ATTN_INLINE void apply_draft(const DraftMask& draft) {
    const int first_new = band.columns - band.rows;
    if (band.rows <= draft.size) {
      first_drafted = first_new;
    } else {
      band.upper = lesser(band.upper, first_new);
    }
  }
};

// Where a request's keys lie. A contiguous cache needs no branch: it has a page size of zero.
class KeyFinder {
 public:
  struct Key {
    int page_id;  // as the table has it
    int slot;
  };

  JAX_ATTN_INLINE KeyFinder(const Problem& problem, const Request& request)
      : pages_(problem.pages),
        ids_(pages_.table + int64_t{request.sequence} * pages_.per_entry),
        pool_(request.pool) {}

  // This has the one load, and stands apart so that it can be asked for early.
  JAX_ATTN_INLINE Key look_up(int key) const {
    const int index = pages_.by_size.divide(key);
    return {pages_ ? ids_[index] : 0, key - index * pages_.size};
  }

  // A page id out of range acts as the nearest that exists.
  JAX_ATTN_INLINE CachePlace place_of(Key key) const {
    return {pool_, greater(lesser(key.page_id, pages_.count - 1), 0), key.slot};
  }

 private:
  const Pages& pages_;
  const int32_t* ids_;
  int pool_;
};

// The indices of the tiles that overlap `keys`. Tiles lie at multiples of their size, so that they
// line up with pages, and so that a key meets the same neighbours in every call.
JAX_ATTN_INLINE Interval aligned_tiles(Interval keys, uint32_t size) {
  return keys.empty() ? Interval{}
                      : Interval{int(keys.begin / size), int(ceil_div<uint32_t>(keys.end, size))};
}

// One tile of a request's rows, for one key head, against some of their keys.
struct ServingTask {
  Request request;
  int key_head;
  Interval rows;
  Interval keys;

  // If other tasks have other parts of the keys: where the partial results of row 0 go. Those of
  // the next row follow after `parts`.
  int first_partial_row = -1;
  int parts = 1;

  // The tiles of a request go from the last, which under causality is the longest.
  JAX_ATTN_INLINE static ServingTask whole(const Problem& problem, const Request& request,
                                           int key_head, int tiles_after, int tile_rows) {
    const int all_rows = request.rows(problem);
    const int tile = ceil_div(all_rows, tile_rows) - 1 - tiles_after;
    const Interval rows{tile * tile_rows, lesser((tile + 1) * tile_rows, all_rows)};
    return {request, key_head, rows, request.keys_of(problem, rows)};
  }

  JAX_ATTN_INLINE bool is_part() const { return first_partial_row >= 0; }

  // The keys that no row needs to test.
  JAX_ATTN_INLINE Interval unmasked(const Problem& problem) const {
    return request.band.seen_by_all(Request::queries_of(problem, rows))
        .intersect({0, request.first_drafted});
  }
};

}  // namespace jax_attn
