// Makes the warps that share a scheduler use its exponential unit in rotation.
#pragma once

#include "cuda/device/ptx/thread.h"
#include "cuda/device/sm90/warpgroup.h"

namespace jax_attn::sm90 {

// Left alone, they slow one another down and so fall into step, and then all leave the unit idle.
// A scheduler has the same warp of each warpgroup.
template <int kConsumers>
class SoftmaxPingPong {
 public:
  // Named barriers from here on are free. Barrier 0 is the whole block's.
  static constexpr int kEndOfBarriers = 1 + kConsumers * kWarpgroupWarps;

  JAX_ATTN_DEVICE explicit SoftmaxPingPong(int consumer)
      : own_(barrier_of(consumer)), next_(barrier_of((consumer + 1) % kConsumers)) {
    if (consumer == kConsumers - 1) signal_after(0.0f);
  }

  JAX_ATTN_DEVICE void wait() const { ptx::named_barrier_sync(own_, kThreads); }

  // ptxas would move a barrier up past any arithmetic, so its number is made to depend on the sign
  // of a result that is never negative.
  JAX_ATTN_DEVICE void signal_after(float result) const {
    ptx::named_barrier_arrive(next_ + (result < 0.0f), kThreads);
  }

 private:
  static constexpr int kThreads =
      2 * warp::kThreads;  // the warp that signals, and the one that waits

  JAX_ATTN_DEVICE static int barrier_of(int consumer) {
    return 1 + consumer * kWarpgroupWarps + warp::index() % kWarpgroupWarps;
  }

  int own_;
  int next_;
};

}  // namespace jax_attn::sm90
