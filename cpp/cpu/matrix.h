// Scratch matrices of floats, their copies to and from the arrays, and their product.
#pragma once

#include <cstdint>
#include <new>

#include "core/problem.h"
#include "cpu/config.h"
#include "cpu/convert.h"
#include "cpu/simd.h"

namespace jax_attn::cpu {
namespace {

// Any two strides, so that a transpose is only another view.
struct View {
  float* data;
  int64_t row_stride;
  int64_t column_stride = 1;

  JAX_ATTN_INLINE float* at(int row, int column) const {
    return data + row * row_stride + column * column_stride;
  }
  JAX_ATTN_INLINE View from(int row, int column = 0) const {
    return {at(row, column), row_stride, column_stride};
  }
  JAX_ATTN_INLINE View transposed() const { return {data, column_stride, row_stride}; }
};

// Owns a view's storage, with rows padded to whole vectors. It starts as zeros.
class Matrix : public View {
 public:
  Matrix(int rows, int columns) : View{nullptr, round_up(columns, kRowAlignment)} {
    bytes_ = rows * row_stride * sizeof(float);
    data = static_cast<float*>(::operator new(bytes_, kCacheLine));
    clear();
  }
  Matrix(const Matrix&) = delete;
  Matrix& operator=(const Matrix&) = delete;
  ~Matrix() { ::operator delete(data, kCacheLine); }

  void clear() { __builtin_memset(data, 0, bytes_); }

 private:
  static constexpr std::align_val_t kCacheLine{64};
  int64_t bytes_;
};

// One head of one sequence of an array.
template <class Element>
class Head {
 public:
  Head(const void* array, Layout layout, int batch, int first_position, int head)
      : first_(static_cast<Element*>(const_cast<void*>(array)) +
               layout.offset(batch, first_position, head)),
        layout_(layout) {}

  void read(Interval positions, View target) const {
    for (int row = 0; row < positions.size(); ++row) {
      const Element* const source = first_ + (positions.begin + row) * layout_.row_stride();
      for (int i = 0; i < layout_.head_size; ++i) *target.at(row, i) = widen(source[i]);
    }
  }

  void write(int position, View source, float factor) const {
    Element* const target = first_ + position * layout_.row_stride();
    for (int i = 0; i < layout_.head_size; ++i) narrow(*source.at(0, i) * factor, target[i]);
  }

  void write_zeros(int position) const {
    Element* const target = first_ + position * layout_.row_stride();
    for (int i = 0; i < layout_.head_size; ++i) target[i] = {};
  }

 private:
  Element* first_;
  Layout layout_;
};

// What one query head of a sequence meets in arrays of each layout.
template <class Element>
struct SequenceHeads {
  const Problem& problem;
  const Sequence& sequence;
  int head;

  Head<Element> like_query(const void* array) const {
    return of_queries(array, problem.query_layout());
  }
  Head<Element> like_out(const void* array) const {
    return of_queries(array, problem.out_layout());
  }
  Head<Element> like_key(const void* array) const {
    return of_keys(array, problem.key_layout(), sequence.key_entry);
  }
  Head<Element> like_value(const void* array) const {
    return of_keys(array, problem.value_layout(), sequence.key_entry);
  }
  Head<Element> like_key_gradient(const void* array) const {
    return of_keys(array, problem.key_layout(), sequence.batch);
  }
  Head<Element> like_value_gradient(const void* array) const {
    return of_keys(array, problem.value_layout(), sequence.batch);
  }

 private:
  Head<Element> of_queries(const void* array, Layout layout) const {
    return {array, layout, sequence.batch, sequence.queries.begin, head};
  }
  Head<Element> of_keys(const void* array, Layout layout, int entry) const {
    return {array, layout, entry, sequence.keys.begin, problem.key_head(head)};
  }
};

// Up to a whole vector past `columns`.
template <class Transform>
JAX_ATTN_INLINE void for_each_vector(View view, int rows, int columns, Transform transform) {
  for (int row = 0; row < rows; ++row) {
    float* const values = view.at(row, 0);
    for (int i = 0; i < columns; i += kLanes) store(values + i, transform(load(values + i)));
  }
}

enum class Into { kOverwrite, kAccumulate };

struct Extent {
  int rows;
  int columns;
  int depth;
};

// The sums of one block stay in registers, beside a row of b and one element of a.
constexpr int kBlockRows = 6;
constexpr int kBlockVectors = kVectorRegisters / 8;

template <Into kInto, int kRows, int kVectors>
JAX_ATTN_INLINE void multiply_block(View result, View a, View b, int depth) {
  Floats sums[kRows][kVectors] = {};
  for (int k = 0; k < depth; ++k) {
    Floats right[kVectors];
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) right[v] = load(b.at(k, 0) + v * kLanes);
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      const Floats left = splat(*a.at(row, k));
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) sums[row][v] += left * right[v];
    }
  }
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      float* const target = result.at(row, 0) + v * kLanes;
      store(target, kInto == Into::kAccumulate ? load(target) + sums[row][v] : sums[row][v]);
    }
  }
}

// Blocks of kRows rows, then what is left in ever smaller ones.
template <Into kInto, int kRows, int kVectors>
JAX_ATTN_INLINE void multiply_columns(View result, View a, View b, int rows, int depth) {
  int row = 0;
  for (; row + kRows <= rows; row += kRows) {
    multiply_block<kInto, kRows, kVectors>(result.from(row), a.from(row), b, depth);
  }
  if constexpr (kRows > 1) {
    multiply_columns<kInto, kRows * 2 / 3, kVectors>(result.from(row), a.from(row), b, rows - row,
                                                     depth);
  }
}

// result (+)= a * b. Rows of `result` and `b` are contiguous, and are used up to a whole vector.
template <Into kInto>
void multiply(View result, View a, View b, Extent extent) {
  constexpr int kBlockColumns = kBlockVectors * kLanes;
  int column = 0;
  for (; column + kBlockColumns - kLanes < extent.columns; column += kBlockColumns) {
    multiply_columns<kInto, kBlockRows, kBlockVectors>(result.from(0, column), a, b.from(0, column),
                                                       extent.rows, extent.depth);
  }
  for (; column < extent.columns; column += kLanes) {
    multiply_columns<kInto, kBlockRows, 1>(result.from(0, column), a, b.from(0, column),
                                           extent.rows, extent.depth);
  }
}

// result = a * b', for a `b` with too few rows to fill a vector. The lanes then run along the sum,
// which is taken up to a whole vector: both sides must be padded with zeros.
void multiply_rows(View result, View a, View b, Extent extent) {
  constexpr int kRows = 4;  // chains that hide one another's latency
  for (int first = 0; first < extent.rows; first += kRows) {
    const float* rows[kRows];
    for (int i = 0; i < kRows; ++i) rows[i] = a.at(lesser(first + i, extent.rows - 1), 0);
    for (int column = 0; column < extent.columns; ++column) {
      Floats sums[kRows] = {};
      for (int k = 0; k < extent.depth; k += kLanes) {
        const Floats right = load(b.at(column, 0) + k);
#pragma GCC unroll 4
        for (int i = 0; i < kRows; ++i) sums[i] += load(rows[i] + k) * right;
      }
#pragma GCC unroll 4
      for (int i = 0; i < kRows; ++i) {
        if (first + i < extent.rows) *result.at(first + i, column) = sum_of_lanes(sums[i]);
      }
    }
  }
}

}  // namespace
}  // namespace jax_attn::cpu
