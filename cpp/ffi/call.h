// The calling convention of the attention targets, on every platform.
//
// Exported programs store it, so it only ever grows: by operands, results and attributes whose
// absence means what a call has always meant.
//
//   forward   query, key, value, optional...                    -> out, lse, optional...
//   backward  query, key, value, out, lse, d_out, optional...   -> d_query, d_key, d_value, ...
//   tangent   query, key, value, lse, d_query, d_key, d_value, optional... -> d_out, d_lse
//
// With a bias or a score function, `lse_remainder` is the forward's third result and an operand of
// the backward. GPU targets have a workspace as their last result. Key and value may have a smaller
// batch than the query and their own gradients (see Problem), and their tangents have theirs. With
// a page table, which only the forward target takes, they are (pages, page size, heads, head size),
// perhaps with that batch in front, and `heads_first` swaps the middle two. With query offsets too,
// the table, the key lengths and the draft mask have an axis for the sequences after the batch. The
// forward target also takes keys and values of E4M3, s8 or u8 (pairs of E2M1), whose scales have
// their rank; see cache_reader.h.
//
// With `value_size` the cache is latent: `value` is the keys' own array, without scales of its own,
// and the values are its first so many channels. With `selects_keys` the call is one of
// core/selection.h, which the backward target takes too. Its d_key and d_value are then float32 and
// of the pool's shape, and for a latent cache d_key includes the values' share and is the only one.
//
// A user's function comes as its origins, which are an optional operand, and its program and its
// number of captures, which are attributes. The captures follow all other operands, those of the
// score function first; see function_reader.h. The backward target's last results are then the
// float32 gradients of those for which the program has partials.
//
// A bit of `mask`, `shown_blocks` or `full_blocks` stands for `block_queries` by `block_keys`
// scores.
//
// The attributes are those of core/options.h, and these, of which only the first is required:
//
//   optional_operands u32, optional_results u32, dropout_threshold u32, dropout_gain f32,
//   family i32, key_sharers i32, rounding i32, rescale_always bool (which has no effect),
//   block_queries i32, block_keys i32, score_program i32[], score_captures i32, mask_program i32[],
//   mask_captures i32, value_size i32
#pragma once

#include <cstdint>
#include <exception>
#include <new>
#include <stdexcept>
#include <string>

#include "core/buffers.h"
#include "core/problem.h"
#include "xla/ffi/api/ffi.h"

namespace jax_attn::ffi {

namespace xla_ffi = ::xla::ffi;

// These tables are the one place that has the order. Python reads them from jax_attn._plan.
inline constexpr const char* kForwardOperands[] = {"query", "key", "value"};
inline constexpr const char* kBackwardOperands[] = {"query", "key", "value", "out", "lse", "d_out"};
inline constexpr const char* kTangentOperands[] = {"query",   "key",   "value",  "lse",
                                                   "d_query", "d_key", "d_value"};

struct OptionalPart {
  const char* name;
  Feature feature;
};

// Those whose bit is set in the attribute `optional_operands` follow, in this order.
inline constexpr OptionalPart kOptionalOperands[] = {
    {"scales", kNoFeature},
    {"query_lengths", kNoFeature},
    {"key_lengths", kNoFeature},
    {"bands", kNoFeature},
    {"d_lse", kNoFeature},
    {"query_offsets", kNoFeature},
    {"key_offsets", kNoFeature},
    {"query_segments", kSegments},
    {"key_segments", kSegments},
    {"sinks", kNoFeature},
    {"mask", kMask},
    {"bias", kBias},
    {"query_words", kDropout},
    {"key_words", kDropout},
    {"lse_remainder", kNoFeature},
    {"page_table", kPages},
    {"gains", kNoFeature},
    {"query_gradient_scales", kNoFeature},
    {"key_scales", kQuantisedCache},
    {"value_scales", kQuantisedCache},
    {"draft_mask", kDraftMask},
    {"score_origins", kNoFeature},  // the program decides which feature it is
    {"mask_origins", kMaskFunction},
    {"shown_blocks", kBlockSummary},
    {"full_blocks", kBlockSummary},
    {"has_far_rows", kNoFeature},
};

// Likewise for `optional_results`, of which the forward target has only the last. With `row_sums`
// come `centres`, `centre_of_query` and, if a score mod is nonlinear, `slope_sums`.
inline constexpr OptionalPart kOptionalResults[] = {
    {"delta", kNoFeature}, {"d_bias", kBias}, {"row_sums", kNoFeature}, {"max_logits", kMaxLogits}};

struct Call {
  xla_ffi::RemainingArgs operands;
  xla_ffi::RemainingRets results;
  xla_ffi::Dictionary attributes;
};

// Binds the members of Call, in their order.
inline auto bind_call() { return xla_ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs(); }

template <class Buffers>
struct Decoded {
  Problem problem;
  Buffers buffers;
  int family;         // of kernels, chosen by hand; 0 otherwise
  Rounding rounding;  // that the forward pass may use where it is cheaper
  size_t results;     // that precede the workspace
};

// These check every shape and type, and throw if one is wrong.
Decoded<ForwardBuffers> decode_forward(const Call& call);
Decoded<BackwardBuffers> decode_backward(const Call& call);
Decoded<TangentBuffers> decode_tangent(const Call& call);

// A GPU kernel needs every head to start on 16 bytes, so Python pads the head sizes.
void require_aligned_heads(const Problem& problem);

// The result that follows the first `declared` ones.
xla_ffi::AnyBuffer decode_workspace(const Call& call, size_t declared);

// No exception may reach XLA, which would abort.
template <class Body>
xla_ffi::Error report_errors(Body body) {
  const std::string prefix = "jax_attn: ";
  try {
    body();
    return xla_ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return xla_ffi::Error::InvalidArgument(prefix + error.what());
  } catch (const std::bad_alloc&) {
    return {xla_ffi::ErrorCode::kResourceExhausted, prefix + "out of host memory"};
  } catch (const std::exception& error) {
    return xla_ffi::Error::Internal(prefix + error.what());
  }
}

}  // namespace jax_attn::ffi
