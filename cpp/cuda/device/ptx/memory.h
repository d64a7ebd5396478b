// Loads, stores and reductions in global and shared memory.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/device/ptx/thread.h"

namespace jax_attn::ptx {

// The block's dynamic shared memory. The alignment is the period of the 128-byte swizzle.
template <class Storage>
JAX_ATTN_DEVICE Storage& shared_storage() {
  extern __shared__ __align__(1024) unsigned char dynamic_shared_memory[];
  return *reinterpret_cast<Storage*>(dynamic_shared_memory);
}

JAX_ATTN_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// For data that no thread writes while the kernel runs.
template <class T>
JAX_ATTN_DEVICE T load_global(const T* address) {
  return __ldg(address);
}

// For data that this thread has written or added to.
template <class T>
JAX_ATTN_DEVICE T load_through_l2(const T* address) {
  return __ldcg(address);
}

// The compiler may merge equal ones of these, which it never does with `load_global`. The address
// takes one instruction, where the compiler's own takes several if `array` is itself a sum.
template <class T>
JAX_ATTN_DEVICE T load_element(const T* array, uint32_t index) {
  const T* address;
  asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(address) : "r"(index), "n"(int{sizeof(T)}), "l"(array));
  __builtin_assume(__isGlobal(address));
  return *address;
}

JAX_ATTN_DEVICE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// The bits of one element of two or four bytes.
template <class T>
JAX_ATTN_DEVICE uint32_t load_global_bits(const T* address) {
  using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
  return __ldg(reinterpret_cast<const Bits*>(address));
}

template <int kWords>
JAX_ATTN_DEVICE void load_global_words(uint32_t (&words)[kWords], const void* address) {
  using Vector =
      std::conditional_t<kWords == 4, uint4, std::conditional_t<kWords == 2, uint2, uint32_t>>;
  const Vector vector = __ldg(static_cast<const Vector*>(address));
  memcpy(words, &vector, sizeof words);
}

template <class T>
JAX_ATTN_DEVICE void store_global(T* address, T value) {
  __stwb(address, value);
}

template <class T>
JAX_ATTN_DEVICE T load_shared(const T* address) {
  return *address;
}

JAX_ATTN_DEVICE int fetch_add(int* address, int value) { return atomicAdd(address, value); }

// Sets a null pointer in shared memory, atomically. Says whether it now has this value.
JAX_ATTN_DEVICE bool claim_shared(float** slot, float* value) {
  using Bits = unsigned long long;
  const Bits own = reinterpret_cast<Bits>(value);
  const Bits before = atomicCAS(reinterpret_cast<Bits*>(slot), 0ull, own);
  return before == 0 || before == own;
}

JAX_ATTN_DEVICE void add_shared(float* address, float value) { atomicAdd(address, value); }

JAX_ATTN_DEVICE void reduce_add(float* address, float value) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(address), "f"(value) : "memory");
}

// The floats that one reduction can add. Those of vectors came with Hopper.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
inline constexpr int kReductionWidth = 4;

JAX_ATTN_DEVICE void reduce_add(float2* address, float2 value) {
  asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(address), "f"(value.x), "f"(value.y)
               : "memory");
}

JAX_ATTN_DEVICE void reduce_add(float4* address, float4 value) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(address), "f"(value.x),
               "f"(value.y), "f"(value.z), "f"(value.w)
               : "memory");
}

JAX_ATTN_DEVICE void reduce_add_widest(float* address, const float* values) {
  reduce_add(reinterpret_cast<float4*>(address), {values[0], values[1], values[2], values[3]});
}
#else
inline constexpr int kReductionWidth = 1;

JAX_ATTN_DEVICE void reduce_add(float2* address, float2 value) {
  reduce_add(&address->x, value.x);
  reduce_add(&address->y, value.y);
}

JAX_ATTN_DEVICE void reduce_add(float4* address, float4 value) {
  reduce_add(reinterpret_cast<float2*>(address), {value.x, value.y});
  reduce_add(reinterpret_cast<float2*>(address) + 1, {value.z, value.w});
}

JAX_ATTN_DEVICE void reduce_add_widest(float* address, const float* values) {
  reduce_add(address, values[0]);
}
#endif

// Four 8 x 8 matrices of 16-bit elements. Lane l gives the address of row l % 8 of matrix l / 8.
JAX_ATTN_DEVICE void load_matrices(uint32_t (&pairs)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(address)
               : "memory");
}

JAX_ATTN_DEVICE void load_matrices_transposed(uint32_t (&pairs)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(address)
               : "memory");
}

JAX_ATTN_DEVICE void load_shared_words(uint32_t (&words)[4], uint32_t address) {
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address)
               : "memory");
}

JAX_ATTN_DEVICE void store_shared_words(uint32_t address, const uint32_t (&words)[1]) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(words[0]) : "memory");
}

JAX_ATTN_DEVICE void store_shared_words(uint32_t address, const uint32_t (&words)[4]) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words[0]),
               "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

JAX_ATTN_DEVICE void store_matrices_transposed(uint32_t address, const uint32_t (&pairs)[4]) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
      "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
      : "memory");
}

// Makes this thread's ordinary writes to shared memory visible to TMA and wgmma.
JAX_ATTN_DEVICE void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

}  // namespace jax_attn::ptx
