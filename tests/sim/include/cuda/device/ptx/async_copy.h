// The model of cpp/cuda/device/ptx/async_copy.h; see machine/async_copy.cc.
#pragma once

#include <cstdint>

#include "cuda/device/ptx/thread.h"

namespace jax_attn::sim {
void copy_async(uint32_t destination, const void* source, int bytes, bool exists);
void wait_for_groups(int left_in_flight);
}  // namespace jax_attn::sim

namespace jax_attn::ptx {

template <int kBytes>
void copy_async(uint32_t destination, const void* source, bool exists) {
  static_assert(kBytes == 4 || kBytes == 8 || kBytes == 16, "cp.async has no other sizes");
  sim::copy_async(destination, source, kBytes, exists);
}

// There are no caches here.
struct CachePolicy {};
inline CachePolicy cache_policy(bool) { return {}; }

inline void copy_chunk_async(CachePolicy, uint32_t destination, const void* source, bool exists) {
  copy_async<16>(destination, source, exists);
}

void commit_copies();

template <int kGroups>
void wait_for_all_but_latest_groups() {
  sim::wait_for_groups(kGroups);
}

inline void wait_for_copies() {
  commit_copies();
  sim::wait_for_groups(0);
}

}  // namespace jax_attn::ptx
