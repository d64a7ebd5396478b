// The model of cpp/cuda/device/ptx/memory.h; see machine/memory.cc, which also sees plain accesses.
#pragma once

#include <vector_types.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "cuda/device/ptx/thread.h"

namespace jax_attn::sim {

enum class Space { kGlobal, kShared };

void* shared_storage(size_t bytes);
void store_shared(uint32_t address, const void* data, size_t bytes);

// Reports an address that is misaligned or in the other space, and an access that is not allowed.
void check_instruction(Space space, const void* address, size_t bytes, bool is_write);

template <class T>
T load(Space space, const T* address) {
  check_instruction(space, address, sizeof(T), false);
  return *address;
}

template <class T>
void store(Space space, T* address, T value) {
  check_instruction(space, address, sizeof(T), true);
  *address = value;
}

}  // namespace jax_attn::sim

namespace jax_attn::ptx {

template <class Storage>
Storage& shared_storage() {
  return *static_cast<Storage*>(sim::shared_storage(sizeof(Storage)));
}

uint32_t shared_address(const void* pointer);

template <class T>
T load_global(const T* address) {
  return sim::load(sim::Space::kGlobal, address);
}

template <class T>
T load_through_l2(const T* address) {
  return load_global(address);
}

template <class T>
T load_element(const T* array, uint32_t index) {
  return load_global(array + index);
}

inline void prefetch_to_l2(const void* address) {
  load_global(static_cast<const uint8_t*>(address));
}

template <class T>
uint32_t load_global_bits(const T* address) {
  return load_global(
      reinterpret_cast<const std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>*>(address));
}

template <int kWords>
void load_global_words(uint32_t (&words)[kWords], const void* address) {
  sim::check_instruction(sim::Space::kGlobal, address, sizeof words, false);
  for (int i = 0; i < kWords; ++i) words[i] = static_cast<const uint32_t*>(address)[i];
}

template <class T>
void store_global(T* address, T value) {
  sim::store(sim::Space::kGlobal, address, value);
}

template <class T>
T load_shared(const T* address) {
  return sim::load(sim::Space::kShared, address);
}

int fetch_add(int* address, int value);
bool claim_shared(float** slot, float* value);
void add_shared(float* address, float value);
void reduce_add(float2* address, float2 value);
void reduce_add(float4* address, float4 value);

// As before Hopper, since a GPU at hand can show the other.
inline constexpr int kReductionWidth = 1;
void reduce_add_widest(float* address, const float* values);
inline void reduce_add(float* address, float value) { reduce_add_widest(address, &value); }

template <int kWords>
void store_shared_words(uint32_t address, const uint32_t (&words)[kWords]) {
  sim::store_shared(address, words, sizeof words);
}

void load_matrices(uint32_t (&pairs)[4], uint32_t address);
void load_matrices_transposed(uint32_t (&pairs)[4], uint32_t address);
void load_shared_words(uint32_t (&words)[4], uint32_t address);
void store_matrices_transposed(uint32_t address, const uint32_t (&pairs)[4]);
void fence_async_proxy();

}  // namespace jax_attn::ptx
