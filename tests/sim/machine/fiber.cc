// ucontext sets up the stack, and GCC's own setjmp does the switching. swapcontext makes a system
// call, and the C library's longjmp looks for cleanup handlers.
#include "machine/fiber.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <new>
#include <utility>

namespace jax_attn::sim {
namespace {

Fiber::Registers outside;

// GCC forbids a jump from the function that saves.
[[noreturn, gnu::noinline]] void jump_to(Fiber::Registers& saved) { __builtin_longjmp(saved, 1); }

}  // namespace

Fiber::Fiber() {
  void* const memory = mmap(nullptr, kGuardBytes + kStackBytes, PROT_NONE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  stack_ = static_cast<std::byte*>(memory) + kGuardBytes;
  if (mprotect(stack_, kStackBytes, PROT_READ | PROT_WRITE) != 0) throw std::bad_alloc();
}

Fiber::~Fiber() { munmap(stack_ - kGuardBytes, kGuardBytes + kStackBytes); }

void Fiber::resume() {
  if (__builtin_setjmp(outside) != 0) return;
  if (entry_) enter();
  jump_to(inside_);
}

void Fiber::suspend() {
  if (__builtin_setjmp(inside_) == 0) jump_to(outside);
}

void Fiber::enter() {
  // Stacks that all ended on the same page offset would all fall into the same cache sets.
  static size_t stagger = 0;
  stagger = (stagger + 9 * 64) % 4096;

  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = stack_, .ss_flags = 0, .ss_size = kStackBytes - stagger};
  context.uc_link = nullptr;
  makecontext(&context, std::exchange(entry_, nullptr), 0);
  setcontext(&context);
  __builtin_unreachable();
}

}  // namespace jax_attn::sim
