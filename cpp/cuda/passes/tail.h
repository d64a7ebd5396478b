// Around a forward kernel: decides whether its last wave is split, and then merges it.
#pragma once

#include "cuda/launch_context.h"
#include "cuda/passes/merge.h"
#include "gpu/tail_rows.h"

namespace jax_attn::cuda {

// Where that pays, for a kernel of which the device holds `workers` blocks. Returns where the parts
// are to go.
inline PartialResults split_tail(gpu::WorkList& work, const Problem& problem, gpu::TileShape shape,
                                 int workers, gpu::Workspace& workspace) {
  // Among several waves of unequal items, the schedule already ends on the shortest.
  const Visibility band = problem.static_visibility();
  const bool is_even = !problem.bands && !problem.query_lengths && !problem.key_lengths &&
                       band.seen_by_all(band.live_rows()).size() == problem.keys;
  if (problem.reproducible || work.tables.order || workers == 0 ||
      !(is_even || work.schedule.size() < workers)) {
    return {};
  }
  const int keys = band.seen_by_any({problem.queries - shape.held, problem.queries}).size();
  // A persistent kernel still has its counter to take.
  const int64_t room =
      workspace.words_left(/*pieces=*/3) / shape.held / PartialResults::row_words(problem);
  work.tail =
      TailSplit::choose(work.schedule.size(), ceil_div(keys, shape.streamed), workers, room);
  return gpu::take_partials(workspace, problem, int64_t{work.tail.all_parts()} * shape.held);
}

inline void merge_tail(const gpu::WorkList& work, const Problem& problem, gpu::TileShape shape,
                       const ForwardBuffers& buffers, PartialResults partials,
                       cudaStream_t stream) {
  if (work.tail.items == 0) return;
  const gpu::TailRows rows{work.schedule, work.tail, shape.held};
  const auto merge = gpu::MergeShape::of(work.tail.parts, problem.value_head_size);
  merge_parts<gpu::TailRows>({problem, buffers, partials, rows, merge}, stream);
}

}  // namespace jax_attn::cuda
