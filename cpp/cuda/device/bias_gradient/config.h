// The kernel for the bias's gradient, which follows the backward pass of every family.
#pragma once

#include "core/bias_gradient.h"
#include "core/feature_sets.h"
#include "cuda/device/kernel.h"
#include "cuda/device/mma/config.h"
#include "cuda/device/passes/config.h"

namespace jax_attn::bias_gradient {

inline constexpr int kBiasTile = BiasGradientTile::kSize;
inline constexpr int kBiasThreads = kBiasTile / warp::kRows * warp::kThreads;

using Variants = TypeList<Biased, General>;

struct Params {
  Problem problem;
  BackwardBuffers buffers;
  passes::StatisticsArrays statistics;
};

template <class Element>
struct Storage;

template <class Math, class Features>
struct Sum : Kernel<Params, Storage<typename Math::Element>, kBiasThreads,
                    Math::kSplit || Features::may_have(kDropout) ? 2 : 3> {};

}  // namespace jax_attn::bias_gradient
