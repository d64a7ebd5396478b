// Lets the pass that gathers each query's statistics run beside FindCentres, which is launched just
// before it. The one waits on latency and the other on bandwidth, and neither reads what the other
// writes. Such a pass has `kStartsEarly`, and calls these first and last.
#pragma once

#include "core/buffers.h"
#include "cuda/device/ptx/thread.h"

namespace jax_attn::passes {

// Without centres, the kernel before this one may still be writing its inputs.
JAX_ATTN_DEVICE void start_beside_centres(const BackwardBuffers& buffers) {
  if (!buffers.centring) ptx::wait_for_previous_kernel();
}

// The next kernel waits only for this one, which must therefore outlast FindCentres.
JAX_ATTN_DEVICE void outlast_centres() {
  if (ptx::block_index() == 0) ptx::wait_for_previous_kernel();
}

}  // namespace jax_attn::passes
