// The single-threaded pieces of CPU attention. kernels.cc is compiled once per instruction set.
#pragma once

#include <cstdint>

#include "core/buffers.h"
#include "core/centring.h"
#include "core/key_split.h"
#include "core/problem.h"
#include "core/requests.h"
#include "core/slots.h"
#include "cpu/config.h"
#include "cpu/segment_index.h"

namespace jax_attn::cpu {

struct DecodingCall {
  const Problem& problem;
  const ForwardBuffers& buffers;
  SplitJobs split;
  PartialResults partials;
};

struct BackwardCall {
  const Problem& problem;
  const BackwardBuffers& buffers;
  RowStatistics* statistics;  // of the log-sum-exp's shape
  SegmentIndex queries;
};

// The backward pass over selected keys, whose lists have been packed.
struct SelectedCall {
  const Problem& problem;
  const BackwardBuffers& buffers;
  uint8_t* row_locks;  // one for each head of each key, held while its gradients are added to
};

// Every `parts`-th tile of keys of one key head, from tile `part`.
struct BackwardTask {
  Sequence sequence;
  int key_head;
  int part;
  int parts;
};

// A task's share of dQ is (group, the sequence's queries, stride) floats. A row has the head size
// padded to whole vectors, and then its RowSums.
enum RowSum { kDScores, kLost, kSlope };

JAX_ATTN_INLINE int row_sums_column(const Problem& problem) {
  return round_up(problem.head_size, kRowAlignment);
}

JAX_ATTN_INLINE int query_gradient_stride(const Problem& problem) {
  return row_sums_column(problem) + kRowAlignment;
}

JAX_ATTN_INLINE int64_t query_gradient_floats(const Problem& problem, const Sequence& sequence) {
  return int64_t{problem.group_size()} * sequence.queries.size() * query_gradient_stride(problem);
}

struct Kernels {
  const char* instruction_set;

  // These three take one tile of queries of one head.
  void (*forward)(const Problem&, const ForwardBuffers&, const SegmentIndex& keys, const HeldTile&,
                  int head);
  void (*tangent)(const Problem&, const TangentBuffers&, const SegmentIndex& keys, const HeldTile&,
                  int head);
  void (*gather_statistics)(const BackwardCall&, const HeldTile&, int head);

  // Takes one CentreTile.
  void (*find_centres)(const BackwardCall&, int tile);

  // Writes dK and dV for the task's keys, and adds to `query_gradient`.
  void (*backward)(const BackwardCall&, const BackwardTask&, float* query_gradient);

  // Corrects, scales, rounds and writes the sum of every part's `query_gradient`.
  void (*store_query_gradient)(const BackwardCall&, const BackwardTask&, float* query_gradient);

  // Writes one BiasGradientTile.
  void (*bias_gradient)(const BackwardCall&, int tile);

  // Adds what one strip of keys gives to the gradients of the captures.
  void (*capture_gradients)(const BackwardCall&, const HeldTile&, int head);

  void (*decode)(const DecodingCall&, const JobPart&);
  void (*merge)(const DecodingCall&, int job);
  void (*serve)(const Problem&, const ForwardBuffers&, const ServingTask&);

  // Writes dQ of one list's heads, and adds to dK and dV.
  void (*selected_backward)(const SelectedCall&, int list, int key_head);
};

#if defined(__aarch64__)
extern const Kernels neon_kernels;  // which every such processor has
#else
extern const Kernels baseline_kernels;
#endif
#if defined(__x86_64__)
extern const Kernels avx2_kernels;
extern const Kernels avx512_kernels;
#endif

}  // namespace jax_attn::cpu
