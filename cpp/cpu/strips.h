// What the forward and backward kernels share: strips of held positions.
#pragma once

#include "core/visibility.h"
#include "cpu/config.h"
#include "cpu/matrix.h"

namespace jax_attn::cpu {
namespace {

// Calls `visit(index, positions)` for each strip of a held tile.
template <class Visit>
void for_each_strip(Interval held, Visit visit) {
  for (int index = 0; index * kStripSize < held.size(); ++index) {
    visit(index, Interval::of_size(held.begin + index * kStripSize, kStripSize).intersect(held));
  }
}

// For each strip, a (head size, strip) matrix: a position is a lane.
class StripMatrices {
 public:
  StripMatrices(int positions, int head_size)
      : storage_(ceil_div(positions, kStripSize) * head_size, kStripSize), head_size_(head_size) {}

  View operator[](int strip) const { return storage_.from(strip * head_size_); }

  // The channels of the held tile's `index`-th position, as a row.
  View position(int index) const {
    return (*this)[index / kStripSize].transposed().from(index % kStripSize);
  }

  template <class Element>
  void read(const Head<Element>& head, Interval held) {
    for_each_strip(
        held, [&](int index, Interval strip) { head.read(strip, (*this)[index].transposed()); });
  }

 private:
  Matrix storage_;
  int head_size_;
};

}  // namespace
}  // namespace jax_attn::cpu
