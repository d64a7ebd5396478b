// FlashAttention-3's ping-pong: the consumer warpgroups take turns to issue their products.
#pragma once

#include "cuda/device/ptx/thread.h"
#include "cuda/device/sm90/warpgroup.h"

namespace jax_attn::sm90 {

// Left alone, the warpgroups fall into step: all multiply, then all exponentiate while the tensor
// cores idle. In rotation, one's softmax always runs beside another's products.
template <int kConsumers>
class PingPong {
 public:
  JAX_ATTN_DEVICE explicit PingPong(int consumer) : consumer_(consumer) {
    if (consumer == kConsumers - 1) signal();
  }

  JAX_ATTN_DEVICE void wait() const { ptx::named_barrier_sync(barrier_of(consumer_), kThreads); }

  JAX_ATTN_DEVICE void signal() const {
    const int next = consumer_ == kConsumers - 1 ? 0 : consumer_ + 1;
    ptx::named_barrier_arrive(barrier_of(next), kThreads);
  }

 private:
  static constexpr int kThreads =
      2 * kWarpgroupThreads;  // the warpgroup that signals, and the one that waits

  // Barrier 0 is the whole block's.
  JAX_ATTN_DEVICE static int barrier_of(int consumer) { return 1 + consumer; }

  int consumer_;
};

}  // namespace jax_attn::sm90
