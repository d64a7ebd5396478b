// The outputs of an FP8 block so far, in true float32.
//
// Hopper's FP8 tensor cores cut every term to 13 bits below the running sum, so a sum that has
// grown large stops taking small terms. They therefore sum only a few tiles at a time, which are
// then added up here. Three warpgroups have no registers for this, so it lies in shared memory.
#pragma once

#include "cuda/device/fp8/softmax.h"
#include "cuda/device/ptx/memory.h"

namespace jax_attn::sm90 {

// No thread touches another's share.
template <int kHeadSize, int kThreads>
class PromotedSums {
 public:
  using Out = warp::Accumulator<kHeadSize>;

  JAX_ATTN_DEVICE void store(int thread, const Out& out, const fp8::Softmax& softmax) {
    maxima_[thread] = {softmax.maximum(0), softmax.maximum(1)};
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const float* const own = out.values + i * kWidth;
      vectors_[i][thread] = {own[0], own[1], own[2], own[3]};
    }
  }

  // What was stored catches up on all rescaling since.
  JAX_ATTN_DEVICE void add_to(int thread, Out& out, const fp8::Softmax& softmax) const {
    const float2 then = ptx::load_shared(&maxima_[thread]);
    const float upper = ptx::exp2(then.x - softmax.maximum(0));
    const float lower = ptx::exp2(then.y - softmax.maximum(1));
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const float4 stored = ptx::load_shared(&vectors_[i][thread]);
      float* const own = out.values + i * kWidth;
      own[0] = ptx::fma(stored.x, upper, own[0]);
      own[1] = ptx::fma(stored.y, upper, own[1]);
      own[2] = ptx::fma(stored.z, lower, own[2]);
      own[3] = ptx::fma(stored.w, lower, own[3]);
    }
  }

 private:
  // Two columns of the thread's upper row, and the same of its lower.
  static constexpr int kWidth = 4, kVectors = Out::kSize / kWidth;

  float4 vectors_[kVectors][kThreads];
  float2 maxima_[kThreads];
};

}  // namespace jax_attn::sm90
