// Hands out pieces of the scratch buffer that XLA allocated for one call.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#include "core/portability.h"

namespace jax_attn::gpu {

struct WorkspaceTooSmall : std::invalid_argument {
  explicit WorkspaceTooSmall(int64_t missing)
      : invalid_argument("the workspace is " + std::to_string(missing) + " bytes too small") {}
};

// An exported program freezes the buffer's size, so a launcher must do with what it is given.
//
// A copy hands out the same bytes again. That lets a kernel reuse those of the one before it.
class Workspace {
 public:
  static constexpr int64_t kAlignment = 256;  // of every piece

  Workspace(void* data, int64_t bytes) : base_(reinterpret_cast<uintptr_t>(data)), size_(bytes) {}

  // For a plan. Its pieces are not null, but there is no memory behind them.
  static Workspace unlimited() { return {reinterpret_cast<void*>(kAlignment), INT64_MAX / 2}; }

  // From now on, this and its copies raise `*peak` to the most bytes that they have handed out.
  void record_peak(int64_t* peak) { peak_ = peak; }

  template <class T>
  static int64_t bytes_for(int64_t count) {
    return round_up(count * static_cast<int64_t>(sizeof(T)), kAlignment);
  }

  int64_t bytes_left() const { return size_ - taken_; }

  template <class T>
  bool has_room_for(int64_t count) const {
    return bytes_for<T>(count) <= bytes_left();
  }

  template <class T>
  T* take(int64_t count) {
    if (!has_room_for<T>(count)) throw WorkspaceTooSmall(bytes_for<T>(count) - bytes_left());
    T* const piece = reinterpret_cast<T*>(base_ + taken_);
    taken_ += bytes_for<T>(count);
    if (peak_) *peak_ = greater(*peak_, taken_);
    return piece;
  }

 private:
  uintptr_t base_;
  int64_t size_;
  int64_t taken_ = 0;
  int64_t* peak_ = nullptr;
};

}  // namespace jax_attn::gpu
