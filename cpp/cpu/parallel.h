// A parallel loop on a thread pool that belongs to someone else.
#pragma once

#include <cstdint>
#include <functional>

namespace jax_attn::cpu {

struct ThreadPool {
  int threads;
  std::function<void(std::function<void()>)> schedule;
};

// Calls `body` for 0 to count - 1, starting them in that order, and rethrows the first exception.
// The caller works too and waits only for calls that have begun, so a busy pool cannot deadlock it.
void parallel_for(const ThreadPool& pool, int64_t count, const std::function<void(int64_t)>& body);

}  // namespace jax_attn::cpu
