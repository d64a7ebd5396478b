// Which tiles of scores add up to which tile of the bias's gradient.
//
// One worker takes one tile of the result and visits its terms in a fixed order. So the sum needs
// no atomics and no buffer of the scores' size, and repeats bit for bit.
#pragma once

#include <cstdint>

#include "core/buffers.h"
#include "core/portability.h"
#include "core/problem.h"

namespace jax_attn {

struct ScoreCorner {
  int batch;
  int head;
  int query;
  int key;
};

class BiasGradientTile {
 public:
  static constexpr int kSize = BiasGradient::kFold;

  JAX_ATTN_INLINE static int64_t count(const BiasGradient& target) {
    const Broadcast& shape = target.shape;
    return int64_t{target.parts} * shape.batch * shape.heads * ceil_div(shape.rows, kSize) *
           ceil_div(shape.columns, kSize);
  }

  // Neighbouring indices take the same part of neighbouring tiles, and so read the same inputs.
  JAX_ATTN_INLINE BiasGradientTile(const Problem& problem, const BiasGradient& target, int index) {
    const Broadcast& shape = target.shape;
    first_.key = take_digit(index, ceil_div(shape.columns, kSize)) * kSize;
    first_.query = take_digit(index, ceil_div(shape.rows, kSize)) * kSize;
    first_.head = take_digit(index, shape.heads);
    const int entry = take_digit(index, shape.batch), part = index;
    first_.batch = entry * shape.sharers;

    rows = lesser(kSize, shape.rows - first_.query);
    columns = lesser(kSize, shape.columns - first_.key);
    const int64_t plane = (int64_t{part} * shape.batch + entry) * shape.heads + first_.head;
    offset = (plane * shape.rows + first_.query) * shape.columns + first_.key;

    heads_ = problem.query_heads / shape.heads;
    query_tiles_ = shape.rows < problem.queries ? ceil_div(problem.queries, kSize) : 1;
    key_tiles_ = shape.columns < problem.keys ? ceil_div(problem.keys, kSize) : 1;
    const int64_t all_terms = int64_t{shape.sharers} * heads_ * query_tiles_ * key_tiles_;
    terms = {static_cast<int>(all_terms * part / target.parts),
             static_cast<int>(all_terms * (part + 1) / target.parts)};
  }

  // At least as many as any tile has. The caller checks that this fits an int.
  JAX_ATTN_INLINE static double most_terms(const Problem& problem, const BiasGradient& target) {
    const Broadcast& shape = target.shape;
    return double(shape.sharers) * (problem.query_heads / shape.heads) *
           ceil_div(problem.queries, shape.rows) * ceil_div(problem.keys, shape.columns);
  }

  JAX_ATTN_INLINE ScoreCorner term(int index) const {
    ScoreCorner corner = first_;
    if (key_tiles_ > 1) corner.key += take_digit(index, key_tiles_) * kSize;
    if (query_tiles_ > 1) corner.query += take_digit(index, query_tiles_) * kSize;
    if (heads_ > 1) corner.head += take_digit(index, heads_);
    corner.batch += index;
    return corner;
  }

  Interval terms;
  int64_t offset;  // of the tile's corner in the result
  int rows;        // that lie within the result
  int columns;

 private:
  JAX_ATTN_INLINE static int take_digit(int& number, int base) {
    const int digit = number % base;
    number /= base;
    return digit;
  }

  ScoreCorner first_;
  int heads_;
  int query_tiles_;
  int key_tiles_;
};

}  // namespace jax_attn
