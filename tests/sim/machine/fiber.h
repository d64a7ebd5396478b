// A function with a stack of its own, which can be left and resumed.
#pragma once

#include <cstddef>
#include <cstdint>

namespace jax_attn::sim {

class Fiber {
 public:
  using Registers = void* [5];  // as __builtin_setjmp keeps them

  Fiber();
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;
  ~Fiber();

  // The next `resume` calls `entry`, which must never return. What ran before is abandoned.
  void restart(void (*entry)()) { entry_ = entry; }

  // From outside: runs the fiber until it suspends.
  void resume();

  // From inside: returns to whoever resumed.
  void suspend();

  bool owns(const void* address) const {
    return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(stack_) < kStackBytes;
  }

 private:
  static constexpr size_t kStackBytes = 256 * 1024;
  static constexpr size_t kGuardBytes = 64 * 1024;

  [[noreturn]] void enter();

  std::byte* stack_;
  void (*entry_)() = nullptr;
  Registers inside_;
};

}  // namespace jax_attn::sim
