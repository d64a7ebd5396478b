// cp.async. A copy lands as late as it may, in its thread's wait, and until then there is NaN.
#include "cuda/device/ptx/async_copy.h"

#include <cstring>

#include "cuda/device/ptx/memory.h"
#include "machine/memory.h"

namespace jax_attn::sim {

constexpr const char* kWhat = "an asynchronous copy";

// It counts as a write both now and when it lands, since the hardware may write at any time
// between.
void copy_async(uint32_t destination, const void* source, int bytes, bool exists) {
  if (exists) check_instruction(Space::kGlobal, source, bytes, false);
  const uint32_t offset = shared_offset(kWhat, destination, bytes, bytes);
  touch_shared(kWhat, offset, bytes, true);
  std::memset(this_block().shared.data() + offset, kNanByte, bytes);
  Thread& thread = this_thread();
  thread.copies.push_back({offset, bytes, exists ? source : nullptr, thread.copy_groups});
}

void wait_for_groups(int left_in_flight) {
  Thread& thread = this_thread();
  auto copy = thread.copies.begin();
  for (; copy != thread.copies.end() && copy->group < thread.copy_groups - left_in_flight; ++copy) {
    touch_shared(kWhat, copy->offset, copy->bytes, true);
    std::byte* const target = this_block().shared.data() + copy->offset;
    copy->source ? std::memcpy(target, copy->source, copy->bytes)
                 : std::memset(target, 0, copy->bytes);
  }
  thread.copies.erase(thread.copies.begin(), copy);
}

}  // namespace jax_attn::sim

void jax_attn::ptx::commit_copies() { ++sim::this_thread().copy_groups; }
