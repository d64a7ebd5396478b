// Keeps a long sum on the tensor cores from drifting.
//
// They cut off what an addition leaves below the accumulator's last bit, and do not round it. So a
// sum shrinks by about half a unit with every instruction: by 0.5% over a million terms. A long sum
// is therefore cut into runs. After each, the accumulator moves to the thread's local memory, where
// ordinary additions collect the runs, and starts again from zero.
#pragma once

#include "core/element.h"
#include "cuda/device/warp/fragment.h"
#include "cuda/device/warp/local_array.h"

namespace jax_attn::warp {

// Where a loop of `count` steps stands, with `left` more to come. Runs are counted from the end.
template <class Element, int kStepTerms>
struct RunEnd {
  static constexpr uint32_t kSteps = kRunTerms<Element> / (kStepTerms > 64 ? 128 : kStepTerms);

  uint32_t left;
  uint32_t count;

  // For a loop that has no count of the steps that are left.
  JAX_ATTN_DEVICE static RunEnd before(uint32_t steps) { return {steps, steps}; }
  JAX_ATTN_DEVICE bool after_step() { return --left, bool(*this); }

  // The fastest kernels loop over one run at a time, as even a branch not taken costs them 4%.
  JAX_ATTN_DEVICE static bool goes_on(uint32_t left) { return left % kSteps != 0; }

  JAX_ATTN_DEVICE explicit operator bool() const { return !goes_on(left) && count > kSteps; }
  JAX_ATTN_DEVICE bool is_first() const { return left + kSteps >= count; }
  JAX_ATTN_DEVICE bool is_last() const { return left == 0; }
};

// The total of the earlier runs.
template <int kSize>
class EarlierRuns : public LocalArray<kSize> {
 public:
  // At the end of a run, before `collect`.
  template <class End>
  JAX_ATTN_DEVICE void prepare(End end) {
#pragma unroll 1
    for (int index = end.is_first() ? 0 : kSize; index < kSize; ++index) (*this)[index] = 0.0f;
  }

  // Moves `sum` here or, after the last run, moves the total there. `factor` brings the earlier
  // runs to the present scale.
  template <class End>
  JAX_ATTN_DEVICE void collect(End end, int index, float& sum, float factor = 1.0f) {
    const float total = (*this)[index] = ptx::fma((*this)[index], factor, sum);
    sum = end.is_last() ? total : 0.0f;
  }

  // The same for a whole accumulator, whose place here begins at `first`.
  template <class End, int kColumns, int kRun>
  JAX_ATTN_DEVICE void collect(End end, int first, Accumulator<kColumns, kRun>& sums,
                               const float (&factors)[kThreadRows] = {1.0f, 1.0f}) {
    sums.for_each([&](float& sum, int row, int column) {
      collect(end, first + column * kThreadRows + row, sum, factors[row]);
    });
  }
};

}  // namespace jax_attn::warp
