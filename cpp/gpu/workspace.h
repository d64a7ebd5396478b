// Hands out pieces of the scratch buffer that XLA allocated for one call.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>

#include "core/portability.h"

namespace jax_attn::gpu {

// An exported program freezes the buffer's size, so a launcher plans within what it is given.
class Workspace {
 public:
  Workspace(void* data, int64_t bytes) : next_(static_cast<std::byte*>(data)), left_(bytes) {}

  template <class T>
  bool has_room_for(int64_t count) const {
    return bytes_for<T>(count) <= left_;
  }

  // Of four bytes, that so many pieces can certainly have between them.
  int64_t words_left(int pieces) const { return (left_ - pieces * kAlignment) / 4; }

  template <class T>
  T* take(int64_t count) {
    const int64_t bytes = bytes_for<T>(count);
    if (bytes > left_) {
      throw std::invalid_argument("the workspace is " + std::to_string(bytes - left_) +
                                  " bytes too small");
    }
    T* piece = reinterpret_cast<T*>(next_);
    next_ += bytes;
    left_ -= bytes;
    return piece;
  }

 private:
  static constexpr int64_t kAlignment = 256;

  template <class T>
  static int64_t bytes_for(int64_t count) {
    return round_up(count * static_cast<int64_t>(sizeof(T)), kAlignment);
  }

  std::byte* next_;
  int64_t left_;
};

}  // namespace jax_attn::gpu
