// How asynchronous copies meet mbarriers.
#pragma once

#include <functional>

#include "cuda/device/ptx/mbarrier.h"
#include "machine/state.h"

namespace jax_attn::sim {

// Claims `bytes` of shared memory for a copy, which reads as NaN until the scheduler lands it. The
// barrier is that of `counter`, or else of the same block.
void start_copy(Block& block, const char* what, uint32_t offset, int bytes, int swizzle_bytes,
                ptx::Mbarrier& barrier, std::function<void()> write, Block* counter = nullptr);

// An arrival that the scheduler lands like a copy, and that hands over what `clock` knows.
void start_arrival(Block& block, ptx::Mbarrier& barrier, const Clock& clock);

void land(const Block& block, const Copy& copy);

}  // namespace jax_attn::sim
