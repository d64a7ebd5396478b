// The model of cpp/cuda/device/ptx/tensor_memory.h; see machine/tensor_memory.cc.
#pragma once

#include <cstdint>

#include "cuda/device/ptx/memory.h"

namespace jax_attn::sim {
void allocate_tensor_memory(uint32_t& result, int columns, int blocks);
void free_tensor_memory(uint32_t address, int columns, int blocks);
void start_tensor_load(float* values, float* maximum, uint32_t address);
void start_tensor_store(uint32_t address, const uint32_t* words, int count);
}  // namespace jax_attn::sim

namespace jax_attn::ptx {

template <int kBlocks>
void allocate_tensor_memory(uint32_t& result, int columns) {
  sim::allocate_tensor_memory(result, columns, kBlocks);
}

template <int kBlocks>
void free_tensor_memory(uint32_t address, int columns) {
  sim::free_tensor_memory(address, columns, kBlocks);
}

void fence_before_sync();
void fence_after_sync();

// One build serves both targets here.
[[gnu::const]] bool is_sm103();

inline void start_tensor_load(float (&values)[32], uint32_t address) {
  sim::start_tensor_load(values, nullptr, address);
}

inline void start_tensor_load_with_maximum(float (&values)[32], float& maximum, uint32_t address) {
  sim::start_tensor_load(values, &maximum, address);
}

template <int kWords>
void start_tensor_store(uint32_t address, const uint32_t (&words)[kWords]) {
  sim::start_tensor_store(address, words, kWords);
}

void finish_tensor_loads();
void finish_tensor_stores();

}  // namespace jax_attn::ptx
