// Which of the per-score features a kernel is compiled for.
//
// A feature that is only possible costs a branch in every step, even where it is absent, and keeps
// the compiler from interleaving what stands on either side. So the common cases have kernels of
// their own, and one general kernel takes every other combination.
#pragma once

#include <cstdint>

#include "core/portability.h"
#include "core/problem.h"

namespace jax_attn {

// The kernel assumes the `kCertain` features, and tests at run time for the `kPossible` ones.
template <uint32_t kCertain, uint32_t kPossible>
struct FeatureSet {
  static constexpr uint32_t kAll = kCertain | kPossible;
  static constexpr bool kHasUsualSlope = false;  // see Capped
  static constexpr bool kIsPerCall = false;      // see PerCall

  // What was generated from a user's functions, in a kernel that is compiled for them.
  using ScoreCode = void;
  using MaskCode = void;

  JAX_ATTN_INLINE static constexpr bool may_have(uint32_t features) { return kAll & features; }

  // `is_on` is what the call says, which the kernel reads only if it does not know.
  JAX_ATTN_INLINE static bool has(Feature feature, bool is_on) {
    return (kCertain & feature) || ((kPossible & feature) && is_on);
  }

  JAX_ATTN_INLINE static bool has_dropout(const Problem& problem) {
    return has(kDropout, bool(problem.dropout));
  }

  // Whether a tile's scores must be tested one by one, given what the map says of it. A mask
  // function that comes without a summary has no map.
  JAX_ATTN_INLINE static bool is_partial(bool by_map) {
    return by_map || (may_have(kMaskFunction) && !may_have(kBlockSummary));
  }

  JAX_ATTN_INLINE static bool serves(const Problem& problem) {
    return (problem.features & ~kCallFeatures & ~kPossible) == kCertain;
  }
};

// A possible pattern is cheap, as only the tiles that it cuts through pay for it.
struct Plain : FeatureSet<0, 0> {};
struct Segmented : FeatureSet<0, kSegments> {};
struct Patterned : FeatureSet<0, kPattern> {};
struct OnlyBiased : FeatureSet<kBias, 0> {};
struct Biased : FeatureSet<kBias, kPattern> {};
struct Dropping : FeatureSet<kDropout, kPattern> {};
struct General : FeatureSet<0, kPattern | kSoftCap | kBias | kDropout> {};

// Those of the serving kernels. Like a pattern, a draft mask costs only the tiles that it cuts.
struct Drafting : FeatureSet<0, kDraftMask> {};
struct Serving : FeatureSet<0, kDraftMask | kSoftCap> {};

// For a static scale / cap whose seventh power is a normal float, as that of every model is. The
// kernel folds those powers into the coefficients of its tanh.
struct Capped : FeatureSet<kSoftCap, kPattern> {
  static constexpr bool kHasUsualSlope = true;

  JAX_ATTN_INLINE static bool serves(const Problem& problem) {
    const float slope = problem.static_scale * problem.inverse_soft_cap;
    return FeatureSet::serves(problem) && !problem.scales && 1e-5f < slope && slope < 1e4f;
  }
};

// The CPU's kernels interpret a user's functions.
struct Interpreted : FeatureSet<0, General::kAll | kPerCallFeatures> {};
struct InterpretedServing : FeatureSet<0, Serving::kAll | kScoreFunction> {};

// On the host, this stands for the features of a kernel that is compiled for its call. In the
// generated source the name means a CompiledFor, so no Params may differ between the two.
struct PerCall : FeatureSet<0, Interpreted::kAll | kDraftMask> {
  static constexpr bool kIsPerCall = true;

  JAX_ATTN_INLINE static bool serves(const Problem& problem) {
    return problem.features & kPerCallFeatures;
  }
};

template <uint32_t kFeatures, class ScoreCodeT, class MaskCodeT>
struct CompiledFor : FeatureSet<kFeatures, 0> {
  static constexpr bool kIsPerCall = true;

  using ScoreCode = ScoreCodeT;
  using MaskCode = MaskCodeT;
};

}  // namespace jax_attn
