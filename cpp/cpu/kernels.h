// The single-threaded pieces of CPU attention. kernels.cc is compiled once per instruction set.
#pragma once

#include <cstdint>

#include "core/problem.h"
#include "core/schedule.h"
#include "cpu/config.h"

namespace jax_attn::cpu {

// Every `parts`-th tile of keys of one key head, from tile `part`.
struct BackwardTask {
  int batch;
  int key_head;
  int part;
  int parts;
};

// A task's share of dQ is (group, queries, padded head size) floats.
JAX_ATTN_INLINE int query_gradient_stride(const Problem& problem) {
  return round_up(problem.head_size, kRowAlignment);
}

JAX_ATTN_INLINE int64_t query_gradient_floats(const Problem& problem) {
  return int64_t{problem.group_size()} * problem.queries * query_gradient_stride(problem);
}

struct Kernels {
  const char* instruction_set;

  // Writes out and lse for one tile of queries.
  void (*forward)(const Problem&, const ForwardBuffers&, WorkItem);

  // Writes dK and dV for the task's keys, and adds to `query_gradient`.
  void (*backward)(const Problem&, const BackwardBuffers&, BackwardTask, float* query_gradient);

  // Scales, rounds and writes the sum of every part's `query_gradient`.
  void (*store_query_gradient)(const Problem&, const BackwardBuffers&, BackwardTask,
                               const float* query_gradient);
};

extern const Kernels baseline_kernels;
#if defined(__x86_64__)
extern const Kernels avx2_kernels;
extern const Kernels avx512_kernels;
#endif

}  // namespace jax_attn::cpu
