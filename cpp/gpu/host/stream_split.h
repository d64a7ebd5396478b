// How a backward pass with few keys divides their queries among blocks, which then add up dK and
// dV.
#pragma once

#include <cstdint>

#include "core/portability.h"

namespace jax_attn::gpu {

struct StreamSplit {
  int64_t items;  // before the split
  int steps;      // of each
  int workers;

  // What an item costs besides its steps, if it is whole and if it is a part.
  int steps_to_store;
  int steps_to_add;

  // The number of parts of each item with which all end soonest. All parts but the last have
  // ceil(steps / parts) steps, and none is empty.
  int best_parts(int least = 1) const {
    constexpr int kMostWaves = 8;
    int best = without_empty(least);
    for (int waves = 1; waves <= kMostWaves; ++waves) {
      const int parts = without_empty(clamp<int64_t>(waves * workers / items, least, steps));
      if (duration(parts) < duration(best)) best = parts;
    }
    return best;
  }

  int64_t duration(int parts) const {
    const int overhead = parts == 1 ? steps_to_store : steps_to_add;
    return ceil_div<int64_t>(items * parts, workers) * (ceil_div(steps, parts) + overhead);
  }

 private:
  int without_empty(int parts) const { return ceil_div(steps, ceil_div(steps, parts)); }
};

}  // namespace jax_attn::gpu
