// The calling convention of the attention targets, on every platform.
//
// Exported programs store it, so it only ever grows: by operands, results and attributes whose
// absence means what a call has always meant.
//
//   forward   query, key, value, optional...                    -> out, lse, optional...
//   backward  query, key, value, out, lse, d_out, optional...   -> d_query, d_key, d_value, ...
//
// With a bias, `lse_remainder` is the forward's third result and an operand of the backward. GPU
// targets have a workspace as their last result. Key and value may have a smaller batch than
// the query and their own gradients; see Problem. With a page table, which only the forward target
// takes, they are (pages, page size, heads, head size), perhaps with that batch in front.
//
//   required attributes  optional_operands u32, scale f32, lower i32, upper i32
//   optional attributes  optional_results u32, soft_cap f32, dropout_threshold u32,
//                        dropout_gain f32, reproducible bool, full_precision bool, family i32,
//                        key_sharers i32, fp8 bool, rescale_always bool, rounding i32,
//                        is_part bool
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

// The bits of the attribute `optional_operands`. Those that are set follow in this order.
enum OptionalOperand : uint32_t {
  kScales = 1 << 0,
  kQueryLengths = 1 << 1,
  kKeyLengths = 1 << 2,
  kBands = 1 << 3,
  kLseCotangent = 1 << 4,
  kQueryOffsets = 1 << 5,
  kKeyOffsets = 1 << 6,
  kQuerySegments = 1 << 7,
  kKeySegments = 1 << 8,
  kSinks = 1 << 9,
  kMask = 1 << 10,
  kBias = 1 << 11,
  kQueryWords = 1 << 12,
  kKeyWords = 1 << 13,
  kLseRemainder = 1 << 14,
  kPageTable = 1 << 15,
  kGains = 1 << 16,
  kQueryGradientScales = 1 << 17,
};

// Likewise, of the backward target's `optional_results`.
enum OptionalResult : uint32_t {
  kDelta = 1 << 0,
  kBiasGradient = 1 << 1,
  kCentring = 1 << 2,  // row_sums, centres, centre_of_query and, with a soft cap, cap_sums
};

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

// Both check every shape and type, and throw if one is wrong.
Decoded<ForwardBuffers> decode_forward(const Call& call);
Decoded<BackwardBuffers> decode_backward(const Call& call);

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
