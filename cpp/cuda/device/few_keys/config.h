// What the kernels share that take sequences whose keys all fit one tile. docs/architecture.md
// explains them.
#pragma once

#include "core/buffers.h"
#include "core/feature_sets.h"
#include "cuda/device/passes/config.h"

namespace jax_attn::few_keys {

// A step is a whole softmax, beside which a branch for each feature costs nothing. The slope of a
// soft cap would need a third tile of scores.
struct Features : FeatureSet<0, kPattern | kBias | kDropout> {};

// Numbers the sequences of all entries. Each packed one fits a tile, and the padding before and
// after them is cut into pieces that do.
struct Sequences {
  int per_entry;

  JAX_ATTN_INLINE static Sequences of(const Problem& problem, int tile) {
    if (!problem.is_packed()) return {1};
    return {problem.boundaries + 1 + greater(problem.queries, problem.keys) / tile};
  }

  JAX_ATTN_INLINE Sequence at(const Problem& problem, uint32_t number, int tile) const {
    if (!problem.is_packed()) return problem.sequence(number);
    const int batch = number / per_entry, index = number % per_entry + 1;
    if (index < problem.boundaries) return problem.sequence(batch, index);
    const auto padding = [&](Side side) {
      const Interval front = problem.packed_extent(side, batch, 0);
      const int piece = index - problem.boundaries, later = piece - ceil_div(front.size(), tile);
      const Interval whole =
          later < 0 ? front : problem.packed_extent(side, batch, problem.boundaries);
      const int first = lesser(whole.begin + (later < 0 ? piece : later) * tile, whole.end);
      return Interval::of_size(first, tile).intersect(whole);
    };
    return {batch, padding(Side::kQueries), padding(Side::kKeys), {}, 0};
  }
};

// A key head's steps are the tiles of all its query heads, and an item is one of `parts` equal
// shares of them. A block takes the item of its own index, and every so many after it.
struct BackwardWork {
  int items;
  int parts;
  int query_tiles;  // of one head of one sequence
  int steps;        // of one key head
};

struct BackwardParams {
  Problem problem;
  BackwardBuffers buffers;
  Sequences sequences;
  BackwardWork work;
  passes::KeySums key_sums;  // if there are several parts
  bool sums_bias;            // each block has a plane of `d_bias`, to which all its steps add
};

}  // namespace jax_attn::few_keys
