// A user's score or mask function, as a call carries it: a program, and the arrays that it reads.
#pragma once

#include <cstdint>

#include "core/divisor.h"
#include "core/portability.h"

namespace jax_attn {

// Within a kernel, query and key count from the start of their sequence. A tile may overhang that,
// and the scores of positions that do not exist are hidden afterwards.
struct alignas(16) ScoreIndex {
  int batch;
  int head;
  int query;
  int key;
};

// An array that the function closes over, flattened. Under `vmap` it has several copies.
struct Capture {
  const void* data;
  uint32_t last;    // index within a copy
  Divisor sharers;  // consecutive entries of the batch that read one copy

  // Of all copies.
  JAX_ATTN_INLINE int64_t elements(int batch) const { return offset(batch - 1, last) + 1; }

  JAX_ATTN_INLINE int64_t offset(int entry, int index) const {
    return copy_offset(entry) + clamped(index);
  }

  JAX_ATTN_INLINE int64_t copy_offset(int entry) const {
    return int64_t{sharers.divide(entry)} * (last + 1);
  }

  // The program is not trusted, so any index stays within the array.
  JAX_ATTN_INLINE uint32_t clamped(int index) const { return lesser<uint32_t>(index, last); }
};

struct Function {
  static constexpr int kMaxCaptures = 12;

  const int32_t* program;  // in the host's memory; see program.h

  // What the function is to take for a sequence's head 0, query 0 and key 0. A kernel may have only
  // a shard of the user's arrays, a part of a ring, or sequences that lie side by side.
  const ScoreIndex* origins;  // (batch, 1 or queries)
  int origins_per_entry;

  Capture captures[kMaxCaptures];

  JAX_ATTN_INLINE explicit operator bool() const { return program != nullptr; }

  // Of the sequence that begins at this query of this entry of the batch.
  JAX_ATTN_INLINE const ScoreIndex* origin(int entry, int first_query) const {
    return origins + int64_t{entry} * origins_per_entry +
           lesser(first_query, origins_per_entry - 1);
  }
};

}  // namespace jax_attn
