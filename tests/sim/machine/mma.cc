// mma.sync in its shapes m16n8k32 for FP8, m16n8k16 for 16-bit elements, and m16n8k8 for TF32.
#include "cuda/device/ptx/mma.h"

#include <bit>

#include "cuda/device/ptx/math.h"
#include "machine/state.h"
#include "machine/truncation.h"

namespace jax_attn::sim {
namespace {

constexpr int kRows = 16, kColumns = 8;

// One value for each column of B or D.
using Row = float __attribute__((vector_size(kColumns * sizeof(float))));

// Of a float, the tensor cores ignore the low bits.
template <class Element>
float element_of(uint32_t bits, int index) {
  if constexpr (std::is_same_v<Element, float>) {
    return std::bit_cast<float>(bits & kTf32Bits);
  } else if constexpr (std::is_same_v<Element, Float8>) {
    return widen_float8(bits >> 8 * index);
  } else {
    return ptx::widen<Element>(bits, index);
  }
}

// A lane has posted its four registers of A and its two of B, and gets its four of the product.
template <class Element>
void multiply(CollectiveSlots& slots) {
  constexpr int kPerRegister = sizeof(uint32_t) / sizeof(Element), kDepth = 8 * kPerRegister;
  float a[kRows][kDepth];
  Row b[kDepth];
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 2 * kPerRegister; ++i) {
      const int half = i / kPerRegister, part = i % kPerRegister;
      const int term = half * kDepth / 2 + lane % 4 * kPerRegister + part;
      a[lane / 4][term] = element_of<Element>(slots[lane][2 * half], part);
      a[lane / 4 + 8][term] = element_of<Element>(slots[lane][2 * half + 1], part);
      b[term][lane / 4] = element_of<Element>(slots[lane][4 + half], part);
    }
  }
  for (int row = 0; row < kRows; ++row) {
    Row sums{};
    for (int term = 0; term < kDepth; ++term) sums += a[row][term] * b[term];
    for (int column = 0; column < kColumns; ++column) {
      slots[row % 8 * 4 + column / 2][row / 8 * 2 + column % 2] =
          std::bit_cast<uint32_t>(float{sums[column]});
    }
  }
}

}  // namespace

template <class Element>
void mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  CollectiveSlots& slots = collective_slots();
  uint32_t* const own = slots[this_thread().lane()];
  std::copy_n(a, 4, own);
  own[4] = b0, own[5] = b1;
  converge("mma.sync", [&] { multiply<Element>(slots); });
  for (int i = 0; i < 4; ++i) d[i] = sim::accumulate(d[i], std::bit_cast<float>(own[i]));
}

template void mma<BFloat16>(float (&)[4], const uint32_t (&)[4], uint32_t, uint32_t);
template void mma<Float16>(float (&)[4], const uint32_t (&)[4], uint32_t, uint32_t);
template void mma<Float8>(float (&)[4], const uint32_t (&)[4], uint32_t, uint32_t);
template void mma<float>(float (&)[4], const uint32_t (&)[4], uint32_t, uint32_t);

}  // namespace jax_attn::sim
