// The calling convention of the attention targets, on every platform.
//
// Exported programs store it, so it never changes under one target name.
//
//   forward   query, key, value, optional...                    -> out, lse
//   backward  query, key, value, out, lse, d_out, optional...   -> d_query, d_key, d_value
//
// GPU targets have a workspace as their last result.
#pragma once

#include <cstdint>
#include <exception>
#include <new>
#include <stdexcept>
#include <string>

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
};

inline constexpr size_t kForwardResults = 2, kBackwardResults = 3;

struct Call {
  xla_ffi::RemainingArgs operands;
  xla_ffi::RemainingRets results;
  uint32_t optional_operands;
  float scale;
  int32_t lower;
  int32_t upper;
};

// Binds the members of Call, in their order.
inline auto bind_call() {
  return xla_ffi::Ffi::Bind()
      .RemainingArgs()
      .RemainingRets()
      .Attr<uint32_t>("optional_operands")
      .Attr<float>("scale")
      .Attr<int32_t>("lower")
      .Attr<int32_t>("upper");
}

template <class Buffers>
struct Decoded {
  Problem problem;
  Buffers buffers;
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
