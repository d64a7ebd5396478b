// cp.async. A copy lands as late as it may, in its thread's wait, and until then there is NaN.
#include "cuda/ptx/async_copy.h"

#include <cstring>

#include "cuda/ptx/memory.h"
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
  this_thread().copies.push_back({offset, bytes, exists ? source : nullptr});
}

}  // namespace jax_attn::sim

void jax_attn::ptx::wait_for_copies() {
  using namespace sim;
  for (const ThreadCopy& copy : this_thread().copies) {
    touch_shared(kWhat, copy.offset, copy.bytes, true);
    std::byte* const target = this_block().shared.data() + copy.offset;
    copy.source ? std::memcpy(target, copy.source, copy.bytes) : std::memset(target, 0, copy.bytes);
  }
  this_thread().copies.clear();
}
