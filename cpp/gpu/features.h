// Which of the per-score features a kernel is compiled for.
//
// A feature that is only possible costs a branch in every step, even where it is absent, and keeps
// the compiler from interleaving what stands on either side. So the common cases have kernels of
// their own, and one general kernel takes every other combination.
#pragma once

#include "core/portability.h"
#include "core/problem.h"

namespace jax_attn::gpu {

enum Feature : unsigned {
  kPattern = 1 << 0,  // segment ids or a mask; only partial tiles pay for it
  kSoftCap = 1 << 1,
  kBias = 1 << 2,
  kDropout = 1 << 3,
};

JAX_ATTN_INLINE unsigned features_of(const Problem& problem) {
  return (problem.has_pattern() ? kPattern : 0u) | (problem.soft_cap != 0.0f ? kSoftCap : 0u) |
         (problem.bias ? kBias : 0u) | (problem.dropout ? kDropout : 0u);
}

template <unsigned kCertain, unsigned kPossible>
struct FeatureSet {
  JAX_ATTN_INLINE static constexpr bool may_have(Feature feature) {
    return (kCertain | kPossible) & feature;
  }

  JAX_ATTN_INLINE static bool has(const Problem& problem, Feature feature) {
    return (kCertain & feature) || (kPossible & feature & features_of(problem));
  }

  static bool serves(const Problem& problem) {
    return (features_of(problem) & ~kPossible) == kCertain;
  }
};

using Plain = FeatureSet<0, 0>;
using Patterned = FeatureSet<0, kPattern>;
using OnlyBiased = FeatureSet<kBias, 0>;
using Biased = FeatureSet<kBias, kPattern>;
using Dropping = FeatureSet<kDropout, kPattern>;
using General = FeatureSet<0, kPattern | kSoftCap | kBias | kDropout>;

// For a slope whose seventh power is a normal float, as that of every model is.
struct Capped : FeatureSet<kSoftCap, kPattern> {
  static bool serves(const Problem& problem) {
    const float slope = problem.soft_cap_slope(problem.static_scale);
    return FeatureSet::serves(problem) && !problem.scales && 1e-5f < slope && slope < 1e4f;
  }
};

// Calls `visit` with a value of the first of `Candidates` that serves the problem. The last must.
template <class First, class... Others, class Visit>
void with_first_serving(const Problem& problem, Visit visit) {
  if constexpr (sizeof...(Others) > 0) {
    if (!First::serves(problem)) return with_first_serving<Others...>(problem, visit);
  }
  visit(First{});
}

}  // namespace jax_attn::gpu
