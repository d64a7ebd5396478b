// Lays out the workspace of a serving kernel and of the passes around it.
#pragma once

#include <cstdint>
#include <optional>

#include "gpu/host/splitting.h"
#include "gpu/host/work_count.h"
#include "gpu/serving_params.h"

namespace jax_attn::serving {

// The most partial results that a plan may use. It does with fewer than it would like.
inline int partial_rows(const Problem& problem, ServingShape shape) {
  constexpr int kMostRows = 51200;
  const int most_parts = ceil_div<int>(
      problem.keys, problem.reproducible ? shape.kReproducibleRun : shape.kFewestPartKeys);
  const int64_t rows = int64_t{problem.batch} * problem.queries * problem.query_heads;
  const int in_waves = shape.kMaxWaves * shape.workers * shape.task_heads * shape.tile_rows;
  return most_parts < 2 ? 0 : lesser<int64_t>(rows * most_parts, lesser(in_waves, kMostRows));
}

// A kernel without `run_keys` sums each task as one, and so gives a reproducible token only if its
// keys are not split.
inline Params take_params(const Problem& problem, const ForwardBuffers& buffers, ServingShape shape,
                          std::optional<int> run_keys, gpu::Workspace& workspace) {
  const auto array = [&](const void* data, const Quantisation& quantisation, int channels) {
    return CacheArray{static_cast<const uint8_t*>(data),
                      quantisation.row_bytes(channels, bytes_of(problem.element_type)),
                      quantisation};
  };
  const int requests =
      gpu::checked_work_count(int64_t{problem.batch} * Request::per_entry(problem));
  shape.partial_rows = run_keys || !problem.reproducible ? partial_rows(problem, shape) : 0;
  return {.problem = problem,
          .buffers = buffers,
          .cache = {array(buffers.key, problem.key_quantisation, problem.head_size),
                    array(buffers.value, problem.value_quantisation, problem.stored_value_size())},
          .shape = shape,
          .run_keys = run_keys.value_or(1 << 30),
          .tables = {requests, workspace.take<PlanTables::Totals>(1),
                     workspace.take<int>(int64_t{PlanTables::kLists} * requests),
                     workspace.take<PlanTables::Cut>(requests)},
          .partials = gpu::take_partials(workspace, problem, shape.partial_rows)};
}

// For the merge, of which a warp takes so many `channels` of a row.
inline int64_t merging_blocks(const Params& params, int channels) {
  const Problem& problem = params.problem;
  const int64_t most_rows =
      lesser<int64_t>(int64_t{problem.batch} * problem.queries * problem.query_heads,
                      params.shape.partial_rows / 2);
  return ceil_div<int64_t>(most_rows * ceil_div(problem.value_head_size, channels), kPassWarps);
}

}  // namespace jax_attn::serving
