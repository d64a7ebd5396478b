// What the launchers of all families share: work lists, split rows, and the passes of the backward.
#pragma once

#include <cstdint>

#include "core/buffers.h"
#include "cuda/device/passes/config.h"
#include "cuda/host/context.h"
#include "gpu/host/splitting.h"
#include "gpu/work_list.h"

namespace jax_attn::cuda {

struct WorkRequest {
  gpu::TileShape shape;
  int64_t token_bytes;  // that are streamed for one position of one head
  int heads_per_item = 1;
  gpu::Anchor anchor = gpu::Anchor::kBand;
  int blocks_per_item = 1;
};

// Blocks with neighbouring tiles of keys stream the same queries, and share them through L2. Under
// a causal mask one has a tile's worth more to do, so it falls behind by that much for each head
// that it takes. This estimates how much of the stream has left L2 before the later block gets
// there.
double share_lost_to_drift(const Problem& problem, const WorkRequest& request);

// Makes the schedule, takes the tables from the workspace, and enqueues the kernels that fill them.
gpu::WorkList make_work_list(const Problem& problem, WorkRequest request, Context& context);

// For a persistent kernel. The counter is cleared and used only if there is more than one wave.
inline gpu::WorkSource share_out(const gpu::WorkList& list, int* counter, const Context& context) {
  return {list, list.size() > context.device.multiprocessors ? context.cleared(counter) : nullptr};
}

// The input of one side, with as many entries as it really has.
inline TensorMap map_of(const Problem& problem, Side side, const void* data, Layout layout,
                        int rows, const Context& context) {
  if (side == Side::kKeys) layout = layout.with_batch(problem.key_batch);
  return context.tensor_map({data, layout, rows, problem.is_packed()});
}

// Last of all that a forward kernel takes from the workspace, as it makes do with what is left.
inline PartialResults split_tail(gpu::WorkList& work, const Problem& problem, gpu::TileShape shape,
                                 int workers, Context& context) {
  constexpr int64_t kMaxRows = 40960;  // two waves of parts
  return gpu::split_tail(work, problem, shape, workers, kMaxRows, context.workspace);
}

template <class Rows>
void merge_parts(const gpu::MergeParams<Rows>& params, const Context& context) {
  with_element(params.problem.element_type, [&]<class Element>(Element) {
    context.launch<passes::Merge<Element, Rows>>(params.shape.blocks(params.rows.size()), params);
  });
}

// After a forward kernel, if its last wave was split.
inline void merge_tail(const gpu::WorkList& work, const Problem& problem, gpu::TileShape shape,
                       const ForwardBuffers& buffers, PartialResults partials,
                       const Context& context) {
  if (work.tail.items > 0)
    merge_parts(tail_merge(work, problem, shape, buffers, partials), context);
}

inline int64_t all_heads(const Problem& problem) {
  return int64_t{problem.batch} * problem.query_heads;
}

// The deltas lie in the call's own result, if it has that one.
passes::StatisticsArrays take_statistics(const Problem& problem, const BackwardBuffers& buffers,
                                         Context& context);

// The centres that core/centring.h subtracts from dQ, if the call has room for them.
void find_key_centres(const Problem& problem, const BackwardBuffers& buffers,
                      const Context& context);

// Takes the statistics, and enqueues a pass that fills them.
passes::StatisticsArrays gather_statistics(const Problem& problem, const BackwardBuffers& buffers,
                                           Context& context);

// The centres, and the statistics.
passes::StatisticsArrays prepare_backward(const Problem& problem, const BackwardBuffers& buffers,
                                          Context& context);

// Cleared, for a backward kernel in which several blocks add to the same keys.
passes::KeySums take_key_sums(const Problem& problem, Context& context, gpu::TailRows tail = {});

// After that kernel, if there are any.
void round_key_sums(const Problem& problem, const BackwardBuffers& buffers, passes::KeySums sums,
                    const Context& context);

// Those of a bias or of a score function's captures. They need both arrays of statistics.
inline bool has_further_gradients(const BackwardBuffers& buffers) {
  return buffers.d_bias.data || buffers.has_capture_gradients();
}

// After the main kernels of any family, if the call has any.
void sum_further_gradients(const Problem& problem, const BackwardBuffers& buffers,
                           passes::StatisticsArrays statistics, const Context& context);

// Portable kernels do that for the captures, whose gradients must have been cleared.
void sum_capture_gradients(const Problem& problem, const BackwardBuffers& buffers,
                           passes::StatisticsArrays statistics, Context context);
void sum_wide_capture_gradients(const Problem& problem, const BackwardBuffers& buffers,
                                passes::StatisticsArrays statistics, Context context);

}  // namespace jax_attn::cuda
