// Splits the steps of the items in a last, partly filled wave, so that they occupy every worker.
#pragma once

#include <cstdint>

#include "core/portability.h"
#include "core/visibility.h"

namespace jax_attn {

struct TailSplit {
  // In steps of a main loop: what beginning and ending an item costs, and what the merge does.
  static constexpr int kItemCost = 2, kMergeCost = 4;
  static constexpr double kSplittingCost = 0.5;  // of every other item, in a kernel that can split
  static constexpr double kMinGain = 0.01;

  int first_item = 0;
  int items = 0;
  int parts = 1;  // of each

  // For a forward pass with `all_items` of about `steps` each. At most `room` parts can be stored.
  JAX_ATTN_INLINE static TailSplit choose(int all_items, int steps, int workers, int64_t room) {
    const int items = all_items % workers, whole_waves = all_items / workers;
    const auto time = [&](int parts) {
      const int waves = ceil_div(items * parts, workers);
      return double(waves) * (ceil_div(steps, parts) + kItemCost) +
             (parts > 1 ? kMergeCost + whole_waves * kSplittingCost : 0);
    };
    TailSplit best;
    double shortest = time(1) - kMinGain * (double(whole_waves) * (steps + kItemCost) + time(1));
    for (int parts = 2; parts <= lesser(steps, workers) && items * parts <= room; ++parts) {
      if (time(parts) < shortest) best = {all_items - items, items, parts}, shortest = time(parts);
    }
    return best;
  }

  JAX_ATTN_INLINE int all_parts() const { return items * parts; }

  // Of the steps that an item turns out to have on the device.
  JAX_ATTN_INLINE Interval steps_of(int part, int steps) const {
    const int share = ceil_div(steps, parts);
    return Interval::of_size(part * share, share).intersect({0, steps});
  }
};

}  // namespace jax_attn
