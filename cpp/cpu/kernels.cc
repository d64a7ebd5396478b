// Compiled once per instruction set, with JAX_ATTN_INSTRUCTION_SET naming it.
#include "cpu/kernels.h"

#include "cpu/backward.h"
#include "cpu/bias_gradient.h"
#include "cpu/capture_gradients.h"
#include "cpu/decoding.h"
#include "cpu/forward.h"
#include "cpu/key_centres.h"
#include "cpu/selected_backward.h"
#include "cpu/serving.h"
#include "cpu/tangent.h"

namespace jax_attn::cpu {
namespace {

void forward(const Problem& problem, const ForwardBuffers& buffers, const SegmentIndex& keys,
             const HeldTile& tile, int head) {
  with_element(problem.element_type, [&]<class Element>(Element) {
    ForwardTile<Element>(problem, buffers, keys, tile, head).run();
  });
}

void tangent(const Problem& problem, const TangentBuffers& buffers, const SegmentIndex& keys,
             const HeldTile& tile, int head) {
  with_element(problem.element_type, [&]<class Element>(Element) {
    TangentTile<Element>(problem, buffers, keys, tile, head).run();
  });
}

void statistics(const BackwardCall& call, const HeldTile& tile, int head) {
  with_element(call.problem.element_type,
               [&]<class Element>(Element) { gather_statistics<Element>(call, tile, head); });
}

void centres(const BackwardCall& call, int tile) {
  with_element(call.problem.element_type, [&]<class Element>(Element) {
    find_centres<Element>(call.problem, call.buffers, tile);
  });
}

void backward(const BackwardCall& call, const BackwardTask& task, float* query_gradient) {
  with_element(call.problem.element_type, [&]<class Element>(Element) {
    const Tiling tiling{task.sequence.live(Side::kKeys), kHeldTile};
    for (int tile = task.part; tiling.start(tile) < task.sequence.keys.size(); tile += task.parts) {
      BackwardTile<Element>(call, task, tiling.span(tile)).run(query_gradient);
    }
  });
}

void store_query_gradient(const BackwardCall& call, const BackwardTask& task,
                          float* query_gradient) {
  const Problem& problem = call.problem;
  with_element(problem.element_type, [&]<class Element>(Element) {
    View row{query_gradient, query_gradient_stride(problem)};
    const float factor = call.buffers.query_gradient_factor(problem, task.sequence.batch);
    for (int member = 0; member < problem.group_size(); ++member) {
      const int head = task.key_head * problem.group_size() + member;
      const Head<Element> target =
          SequenceHeads<Element>{problem, task.sequence, head}.like_query(call.buffers.d_query);
      for (int query = 0; query < task.sequence.queries.size(); ++query, row = row.from(1)) {
        if (call.buffers.centring)
          subtract_centre<Element>(problem, {problem, call.buffers, task.sequence, head, query},
                                   row);
        target.write(query, row, factor);
      }
    }
  });
}

void bias_gradient(const BackwardCall& call, int tile) {
  with_element(call.problem.element_type,
               [&]<class Element>(Element) { BiasGradientSum<Element>(call, tile).run(); });
}

void capture_gradients(const BackwardCall& call, const HeldTile& tile, int head) {
  with_element(call.problem.element_type, [&]<class Element>(Element) {
    CaptureGradientSum<Element>(call, tile, head).run();
  });
}

void decode(const DecodingCall& call, const JobPart& part) {
  with_element(call.problem.element_type,
               [&]<class Element>(Element) { DecodingPart<Element>(call, part).run(); });
}

void merge(const DecodingCall& call, int job) {
  with_element(call.problem.element_type,
               [&]<class Element>(Element) { merge_job<Element>(call, job); });
}

void serve(const Problem& problem, const ForwardBuffers& buffers, const ServingTask& task) {
  with_element(problem.element_type,
               [&]<class Element>(Element) { ServingTile<Element>(problem, buffers, task).run(); });
}

void selected_backward(const SelectedCall& call, int list, int key_head) {
  with_element(call.problem.element_type, [&]<class Element>(Element) {
    SelectedBackward<Element>(call, list, key_head).run();
  });
}

}  // namespace

#define JAX_ATTN_DEFINE_KERNELS_FOR(name)                                                        \
  const Kernels name##_kernels {                                                                 \
    #name, forward, tangent, statistics, centres, backward, store_query_gradient, bias_gradient, \
        capture_gradients, decode, merge, serve, selected_backward                               \
  }
#define JAX_ATTN_DEFINE_KERNELS(name) JAX_ATTN_DEFINE_KERNELS_FOR(name)
JAX_ATTN_DEFINE_KERNELS(JAX_ATTN_INSTRUCTION_SET);

}  // namespace jax_attn::cpu
