// What the kernels in gpu/ ask of a CUDA thread.
#pragma once

#include <cstdint>

#include "core/score_operands.h"
#include "cuda/device/warp/lanes.h"

namespace jax_attn::passes {

struct Lanes {
  using Mask = uint32_t;
  static constexpr int kCount = warp::kThreads;

  JAX_ATTN_DEVICE static int block() { return ptx::block_index(); }
  JAX_ATTN_DEVICE static uint32_t thread() { return ptx::thread_index(); }
  JAX_ATTN_DEVICE static int warp() { return warp::index(); }
  JAX_ATTN_DEVICE static int lane() { return warp::lane(); }

  JAX_ATTN_DEVICE static Mask below(int lane) { return low_bits(lane); }
  JAX_ATTN_DEVICE static Mask ballot(bool predicate) { return ptx::ballot(predicate); }
  JAX_ATTN_DEVICE static bool any(bool predicate) { return ptx::any_lane(predicate); }
  JAX_ATTN_DEVICE static void sync_block() { ptx::sync_block(); }

  template <class T>
  JAX_ATTN_DEVICE static T shuffle_xor(T value, int lane_mask) {
    return ptx::shuffle_xor(value, lane_mask);
  }
};

}  // namespace jax_attn::passes
