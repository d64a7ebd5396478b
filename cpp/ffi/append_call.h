// The calling convention of the target of append_to_pages. Like that of call.h, it only ever grows.
//
//   pages, new (E, tokens, K, H), page_table (E, B, pages), lengths (E, B), offsets (E, B + 1),
//   [scales] -> pages, [scales], and on a GPU a workspace
//
//   attributes  optional_operands u32, and optionally optional_results u32, heads_first bool and
//               family i32
//
// The pages and their scales are as in call.h, with a pool for each of the E entries. The results
// are their operands' own buffers. Scales that are a result are computed, and any others are fixed.
#pragma once

#include "core/append.h"
#include "ffi/call.h"

namespace jax_attn::ffi {

struct DecodedAppend {
  AppendCall call;
  int family;  // of kernels, chosen by hand; 0 otherwise
};

// Checks every shape and type, and throws if one is wrong.
DecodedAppend decode_append(const Call& call);

}  // namespace jax_attn::ffi
