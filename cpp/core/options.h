// The static options of a call, and the features that a kernel must claim before it gets a call.
//
// An option is declared here and nowhere else in C++: its feature, its field and its attribute.
#pragma once

#include <cstdint>

namespace jax_attn {

// What some kernel lacks, or could silently ignore. Kernels list those that they support
// (support.h), so a new one is refused everywhere until a kernel claims it.
enum Feature : uint32_t {
  kNoFeature = 0,  // for what every kernel must take

  // These concern the call as a whole.
  kFloat32 = 1 << 0,
  kFloat8 = 1 << 1,
  kPages = 1 << 2,
  kReproducible = 1 << 3,
  kRagged = 1 << 4,
  kQuantisedCache = 1 << 5,
  kSmallPages = 1 << 6,
  kHeadsFirst = 1 << 7,
  kReproduciblePages = 1 << 8,  // a token has the same bits in a prompt and in a decoding step
  kLatent = 1 << 9,             // the values are the first channels of the keys
  kSelectedKeys = 1 << 10,      // see selection.h
  kCacheFeatures = kRagged | kQuantisedCache | kSmallPages | kHeadsFirst | kReproduciblePages |
      kLatent | kSelectedKeys,
  kReproducibleCaptures = 1 << 11,
  kCallFeatures = kFloat32 | kFloat8 | kPages | kReproducible | kCacheFeatures |
      kReproducibleCaptures,

  // All others act on single scores or weights; see score_hook.h and feature_sets.h.
  kSegments = 1 << 12,
  kMask = 1 << 13,
  kSoftCap = 1 << 14,
  kBias = 1 << 15,
  kDropout = 1 << 16,
  kDraftMask = 1 << 17,
  kAdditiveFunction = 1 << 18,   // a user's score function whose slope is 1
  kNonlinearFunction = 1 << 19,  // any other
  kMaskFunction = 1 << 20,
  kBlockSummary = 1 << 21,  // of a mask function
  kMaxLogits = 1 << 22,
  kPattern = kSegments | kMask,  // either can hide whole tiles of scores
  kScoreFunction = kAdditiveFunction | kNonlinearFunction,

  // On a GPU, a kernel with any of these is compiled for its call; see cuda/host/source.h.
  kPerCallFeatures = kScoreFunction | kMaskFunction | kBlockSummary | kMaxLogits,
};

// By bit, to follow "the kernels take no".
inline constexpr const char* kFeatureNames[] = {"float32",
                                                "FP8",
                                                "pages",
                                                "reproducible calls",
                                                "ragged batches",
                                                "quantised caches",
                                                "pages of other than a multiple of 16 tokens",
                                                "pages with their heads first",
                                                "reproducible paged calls",
                                                "latent caches",
                                                "selected keys",
                                                "reproducible gradients of captured arrays",
                                                "segment ids",
                                                "mask",
                                                "soft cap",
                                                "bias",
                                                "dropout",
                                                "draft mask",
                                                "score function",
                                                "score function",
                                                "mask function",
                                                "block mask of a function",
                                                "largest logits"};

// Known while tracing, and the same for the whole batch.
struct Options {
  float static_scale;
  int static_lower;  // the edges of the band; see visibility.h
  int static_upper;
  float soft_cap;  // 0 for none
  float inverse_soft_cap;
  bool reproducible;     // sums must not depend on the order in which blocks run
  bool is_part;          // the keys are only some of those that gave the output
  bool full_precision;   // float32 must not be rounded to TF32
  bool quantises;        // the forward pass multiplies in FP8
  bool or_16_bits;       // but only where the plan finds that faster
  bool heads_first;      // a page is (heads, tokens, head size)
  bool selects_keys;     // the page table is a list of keys; see selection.h
  int longest_sequence;  // if not 0, no packed sequence has more queries or keys
  uint32_t features;     // that the call has, by its options, its operands and its dtype

  // Names each field's attribute in the custom call. An optional one is zero where it is absent,
  // and turns its feature on where it is not zero.
  template <class Attributes>
  void read(Attributes& attributes) {
    attributes.required("scale", static_scale);
    attributes.required("lower", static_lower);
    attributes.required("upper", static_upper);
    attributes.optional("soft_cap", soft_cap, kSoftCap);
    attributes.optional("reproducible", reproducible, kReproducible);
    attributes.optional("is_part", is_part, kNoFeature);
    attributes.optional("full_precision", full_precision, kNoFeature);
    attributes.optional("fp8", quantises, kFloat8);
    attributes.optional("or_16_bits", or_16_bits, kNoFeature);
    attributes.optional("heads_first", heads_first, kHeadsFirst);
    attributes.optional("selects_keys", selects_keys, kSelectedKeys);
    attributes.optional("longest_sequence", longest_sequence, kNoFeature);
    inverse_soft_cap = soft_cap == 0.0f ? 0.0f : 1.0f / soft_cap;
  }
};

}  // namespace jax_attn
