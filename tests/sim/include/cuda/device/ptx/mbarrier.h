// The model of cpp/cuda/device/ptx/mbarrier.h; see machine/mbarrier.cc.
#pragma once

#include <cstdint>

#include "cuda/device/ptx/memory.h"

namespace jax_attn::ptx {

struct alignas(8) Mbarrier {
  uint64_t opaque;
};

void mbarrier_init(Mbarrier& barrier, int arrivals);
void mbarrier_arrive(Mbarrier& barrier);
void mbarrier_arrive_expecting(Mbarrier& barrier, int bytes);
void mbarrier_wait(Mbarrier& barrier, uint32_t parity);

}  // namespace jax_attn::ptx
