// The first of the two launches of a SwigluCall: the norm, the modulation and the quantiser.
#pragma once

#include "core/swiglu.h"
#include "cuda/device/kernel.h"
#include "cuda/device/warp/sizes.h"

namespace jax_attn::swiglu {

inline constexpr int kWarps = 4, kThreads = kWarps * warp::kThreads, kResidentBlocks = 8;

// (rows, channels), in the weight's format.
struct Activations {
  void* values;
  float* scales;  // one for each row, if they are quantised
};

struct Params {
  SwigluCall call;
  Activations activations;
};

struct Storage;

template <class Element>
struct Activate : Kernel<Params, Storage, kThreads, kResidentBlocks> {};

}  // namespace jax_attn::swiglu
