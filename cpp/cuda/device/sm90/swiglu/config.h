// The tiles and parameters of the Hopper product with SwiGLU for its epilogue.
#pragma once

#include "core/swiglu.h"
#include "cuda/device/sm90/config.h"

namespace jax_attn::sm90 {

// A tile has `kColumns` of the gate, and as many of the up projection.
struct SwigluTiles {
  static constexpr int kRows = 128, kColumns = 128, kStages = 4, kClusterBlocks = 2;
  static constexpr int kExactSteps = 8;  // that FP8 tensor cores may sum by themselves
};

struct SwigluParams {
  TensorMap activations;
  TensorMap weight;
  SwigluCall call;
  const float* row_scales;
  PairSchedule schedule;
  int* claimed;
};

using SwigluRoles = Roles<SwigluTiles::kRows / kWarpgroupRows, SwigluTiles::kClusterBlocks>;

template <class Element>
struct SwigluStorage;

template <class Element>
struct Swiglu : PersistentKernel<SwigluParams, SwigluStorage<Element>, SwigluRoles> {};

}  // namespace jax_attn::sm90
