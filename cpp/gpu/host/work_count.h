// Kernels number their blocks and tiles in 32 bits.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#include "core/slots.h"

namespace jax_attn::gpu {

// The count as an int, or an error if it is above `most`.
inline int checked_work_count(int64_t count, int most = kMaxPosition) {
  if (count > most) {
    throw std::invalid_argument("the call has " + std::to_string(count) + " tiles, and at most " +
                                std::to_string(most) + " fit one launch; split the batch");
  }
  return static_cast<int>(count);
}

// The groups of so many planes, whose indices all fit an int.
template <class Groups>
Groups checked_groups(const Problem& problem, Side side, int64_t planes) {
  const int per_plane = checked_work_count(Groups::in_plane(problem, side), INT32_MAX);
  checked_work_count(planes * per_plane, INT32_MAX);
  return {per_plane};
}

}  // namespace jax_attn::gpu
