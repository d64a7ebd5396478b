// The end of a forward pass: normalises a warp's rows, and writes them with their log-sum-exp.
#pragma once

#include <cstdint>

#include "core/buffers.h"
#include "cuda/warp/global_rows.h"
#include "gpu/work_list.h"

namespace jax_attn::warp {

template <class Element, class Softmax, class Out>
JAX_ATTN_DEVICE void store_forward_result(const Problem& problem, const ForwardBuffers& buffers,
                                          const gpu::Plan& plan, int first_query,
                                          const Softmax& softmax, Out& out) {
  const Sequence& sequence = plan.sequence;
  float factors[kThreadRows];
  LogSum sums[kThreadRows];
#pragma unroll
  for (int row = 0; row < kThreadRows; ++row) factors[row] = softmax.finish(row, sums[row]) * problem.dropout.gain;
  if (problem.sinks) {
    const float sink = problem.sink(sequence.batch, plan.head);
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) factors[row] *= sums[row].join(sink);
  }
  out.scale_rows(factors);
  const auto target = GlobalRows<Element>::of(buffers.out, problem.out_layout(), sequence.batch,
                                              plan.head, sequence.queries);
  store(target.from(first_query), out);

  const int row = lane_in_quad(), query = first_query + fragment_row(row);
  if (row >= kThreadRows || !target.rows.contains(query)) return;
  const LogSum own = row == 0 ? sums[0] : sums[1];
  const int64_t offset = problem.row_offset(sequence, plan.head) + query;
  ptx::store_global(buffers.lse + offset, own.total());
  if (Softmax::kIsExact && buffers.lse_remainder) ptx::store_global(buffers.lse_remainder + offset, own.remainder());
}

}  // namespace jax_attn::warp
