// Sixteen rows of a matrix, spread over a warp's registers as both mma.sync and wgmma have them.
//
// A thread holds two rows, eight apart, and a quarter of their columns. The other three lanes of
// its quad hold the rest.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/device/ptx/math.h"
#include "cuda/device/warp/lanes.h"

namespace jax_attn::warp {

// The row of the fragment that is this thread's first (0) or second (1).
JAX_ATTN_DEVICE int fragment_row(int row) { return quad() + row * 8; }

// A thread's columns come in runs of `kRunLength`. The instructions give it runs of two; a kernel
// that permutes the other operand's rows gets longer ones, and with them wider loads and stores.
template <int kColumnCount, int kRunLength>
struct Accumulator {
  static constexpr int kColumns = kColumnCount;
  static constexpr int kRun = kRunLength;
  static constexpr int kThreadColumns = kColumns / kQuadLanes;
  static constexpr int kSize = kThreadRows * kThreadColumns;
  static_assert(kThreadColumns % kRun == 0, "every thread has whole runs");

  float values[kSize];

  // This thread's `column`-th column is first_column() + column_offset(column).
  JAX_ATTN_DEVICE static int first_column() { return lane_in_quad() * kRun; }
  JAX_ATTN_DEVICE static constexpr int column_offset(int column) {
    return column / kRun * kRun * kQuadLanes + column % kRun;
  }

  JAX_ATTN_DEVICE float& at(int row, int column) { return values[index(row, column)]; }
  JAX_ATTN_DEVICE float at(int row, int column) const { return values[index(row, column)]; }

  // Calls `visit(value, row, column)` with this thread's own row and column numbers.
  template <class Visit>
  JAX_ATTN_DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) visit(values[i], i / 2 % 2, i / 4 * 2 + i % 2);
  }

  // Among this thread's columns. Two chains hide the latency of one another's comparisons.
  JAX_ATTN_DEVICE float largest_in_row(int row) const {
    float chains[2] = {at(row, 0), at(row, 1)};
#pragma unroll
    for (int column = 2; column < kThreadColumns; ++column) {
      chains[column % 2] = ptx::max(chains[column % 2], at(row, column));
    }
    return ptx::max(chains[0], chains[1]);
  }

  JAX_ATTN_DEVICE void clear() {
    for_each([](float& value, int, int) { value = 0.0f; });
  }

  JAX_ATTN_DEVICE void scale(float factor) {
    for_each([=](float& value, int, int) { value *= factor; });
  }

  JAX_ATTN_DEVICE void scale_rows(const float (&factors)[kThreadRows]) {
    for_each([&](float& value, int row, int) { value *= factors[row]; });
  }

  JAX_ATTN_DEVICE void pin() {
    for_each([](float& value, int, int) { ptx::pin(value); });
  }

 private:
  JAX_ATTN_DEVICE static int index(int row, int column) {
    return column / 2 * 4 + row * 2 + column % 2;
  }
};

// One bit for each of a thread's elements in an accumulator.
struct ElementBits {
  uint32_t rows[kThreadRows] = {~0u, ~0u};

  JAX_ATTN_DEVICE bool has(int row, int column) const { return rows[row] & (1u << column); }
  JAX_ATTN_DEVICE ElementBits operator&(ElementBits more) const {
    return {{rows[0] & more.rows[0], rows[1] & more.rows[1]}};
  }
};

// Testing bits costs about one instruction an element, where two comparisons would cost three.
template <class Tile>
JAX_ATTN_DEVICE void keep_only(Tile& tile, ElementBits kept, float replacement) {
  static_assert(Tile::kThreadColumns <= 32, "a thread's columns fit one word");
  tile.for_each([&](float& value, int row, int column) {
    if (!kept.has(row, column)) value = replacement;
  });
}

// Elements that are ready to be the left side of a product: four registers for each step of its
// sum. An accumulator's layout is an operand's, so rounding needs no exchange between threads,
// as long as the other side has its terms in the same order.
template <class Element, int kColumns>
struct Operand {
  static constexpr int kPerRegister = sizeof(uint32_t) / sizeof(Element);
  static constexpr bool kPaired = kPerRegister == 2;
  static constexpr int kStepDepth = 2 * kQuadLanes * kPerRegister;
  static constexpr int kSteps = kColumns / kStepDepth;

  uint32_t registers[kSteps][4];

  template <int kRun>
  JAX_ATTN_DEVICE void round_from(const Accumulator<kColumns, kRun>& source) {
    for_each([&](uint32_t& value, int row, int column) {
      if constexpr (kPaired) {
        value = ptx::pack<Element>(source.at(row, column), source.at(row, column + 1));
      } else if constexpr (std::is_same_v<Element, Float8>) {
        value = ptx::pack_float8(source.at(row, column), source.at(row, column + 1),
                                 source.at(row, column + 2), source.at(row, column + 3));
      } else {
        value = ptx::bits_of(source.at(row, column));
      }
    });
  }

  // The register that holds this element and its neighbour.
  JAX_ATTN_DEVICE uint32_t pair(int row, int column) const {
    static_assert(kPaired, "a float has a register of its own");
    return registers[column / 4][column / 2 % 2 * 2 + row];
  }

  JAX_ATTN_DEVICE float at(int row, int column) const {
    return ptx::widen<Element>(pair(row, column), column % 2);
  }

  // Calls `visit(value, row)` with the sum of the elements in each of this thread's registers.
  template <class Visit>
  JAX_ATTN_DEVICE void for_each_sum(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kSteps * 4; ++i) {
      const uint32_t word = registers[i / 4][i % 4];
      if constexpr (kPaired) {
        visit(ptx::widen<Element>(word, 0) + ptx::widen<Element>(word, 1), i % 2);
      } else {
        visit(ptx::float_from(word), i % 2);
      }
    }
  }

  JAX_ATTN_DEVICE void keep_only(ElementBits kept) {
    for_each([&](uint32_t& value, int row, int column) {
      if (!kept.has(row, column)) value &= kPaired ? 0xffff0000 : 0;
      if (kPaired && !kept.has(row, column + 1)) value &= 0x0000ffff;
    });
  }

  JAX_ATTN_DEVICE void pin() {
    for_each([](uint32_t& value, int, int) { ptx::pin(value); });
  }

 private:
  // Calls `visit(register, row, its first column)`.
  template <class Visit>
  JAX_ATTN_DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kSteps * 4; ++i) {
      visit(registers[i / 4][i % 4], i % 2, i / 2 * kPerRegister);
    }
  }
};

}  // namespace jax_attn::warp
