// Makes the consumer warpgroups issue their products in rotation.
#pragma once

#include "cuda/ptx/thread.h"
#include "cuda/sm90/warpgroup.h"

namespace jax_attn::sm90 {

// Left alone, the warpgroups fall into step: all multiply, then all exponentiate while the tensor
// cores idle. In rotation, one's softmax always runs beside another's products.
template <int kConsumers>
class Turns {
 public:
  JAX_ATTN_DEVICE explicit Turns(int consumer) : consumer_(consumer) {
    if (consumer == kConsumers - 1) pass();
  }

  JAX_ATTN_DEVICE void take() const { ptx::named_barrier_sync(barrier_of(consumer_), kThreads); }

  JAX_ATTN_DEVICE void pass() const {
    const int next = consumer_ == kConsumers - 1 ? 0 : consumer_ + 1;
    ptx::named_barrier_arrive(barrier_of(next), kThreads);
  }

 private:
  static constexpr int kThreads = 2 * kWarpgroupThreads;  // the one that passes, the one that takes

  // Barrier 0 is the whole block's.
  JAX_ATTN_DEVICE static int barrier_of(int consumer) { return 1 + consumer; }

  int consumer_;
};

}  // namespace jax_attn::sm90
