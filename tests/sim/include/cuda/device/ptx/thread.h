// The model of cpp/cuda/device/ptx/thread.h; see machine/collectives.cc.
#pragma once

#include <vector_types.h>

#include <cstdint>

#include "core/portability.h"

namespace jax_attn::sim {
uint32_t shuffle_xor(uint32_t bits, int lane_mask);
uint32_t shuffle(uint32_t bits, int source_lane);
void set_registers(int count, bool grow);
uint32_t next_cycle();
}  // namespace jax_attn::sim

namespace jax_attn::ptx {

// Constant for a fiber, which lets the compiler keep them out of loops.
[[gnu::const]] uint32_t thread_index();
inline uint32_t held_thread_index() { return thread_index(); }
inline uint32_t other_opaque_zero() { return 0; }
inline uint32_t opaque_zero() { return 0; }
[[gnu::const]] int block_index();
[[gnu::const]] int block_count();

// Time is not modelled. Each reading of the clock is one later than the one before.
inline uint32_t cycle() { return sim::next_cycle(); }

template <class T>
T shuffle_xor(T value, int lane_mask) {
  return __builtin_bit_cast(T, sim::shuffle_xor(__builtin_bit_cast(uint32_t, value), lane_mask));
}

template <class T>
T shuffle(T value, int source_lane) {
  return __builtin_bit_cast(T, sim::shuffle(__builtin_bit_cast(uint32_t, value), source_lane));
}

inline void pin(float&) {}
inline void pin(uint32_t&) {}

template <class T>
void pin(T*&) {}

// Launches never overlap here.
inline void let_next_kernel_start() {}
inline void wait_for_previous_kernel() {}

int uniform(int value);
uint32_t ballot(bool predicate);
bool any_lane(bool predicate);
bool elect_one();
void sync_warp();
void sync_block();
void named_barrier_sync(int id, int threads);
void named_barrier_arrive(int id, int threads);

template <int kRegisters>
void grow_registers() {
  sim::set_registers(kRegisters, true);
}

template <int kRegisters>
void shrink_registers() {
  sim::set_registers(kRegisters, false);
}

}  // namespace jax_attn::ptx
