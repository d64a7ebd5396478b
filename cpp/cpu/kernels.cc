// Compiled once per instruction set, with JAX_ATTN_INSTRUCTION_SET naming it.
#include "cpu/kernels.h"

#include "cpu/backward.h"
#include "cpu/forward.h"

namespace jax_attn::cpu {
namespace {

template <class Visit>
void with_element(ElementType type, Visit visit) {
  switch (type) {
    case ElementType::kFloat32:
      return visit(float{});
    case ElementType::kBFloat16:
      return visit(BFloat16{});
    case ElementType::kFloat16:
      return visit(Float16{});
  }
}

void forward(const Problem& problem, const ForwardBuffers& buffers, WorkItem work) {
  with_element(problem.element_type,
               [&]<class Element>(Element) { ForwardTile<Element>(problem, buffers, work).run(); });
}

void backward(const Problem& problem, const BackwardBuffers& buffers, BackwardTask task,
              float* query_gradient) {
  with_element(problem.element_type, [&]<class Element>(Element) {
    const Matrix deltas(problem.group_size(), problem.queries);
    compute_deltas<Element>(problem, buffers, task, deltas);
    const Tiling tiling{problem.visibility(task.batch).columns, kHeldTile};
    const int tiles = tiles_to_cover(problem.keys, kHeldTile, problem.key_lengths);
    for (int tile = task.part; tile < tiles; tile += task.parts) {
      BackwardTile<Element>(problem, buffers, task, tiling.span(tile)).run(deltas, query_gradient);
    }
  });
}

void store_query_gradient(const Problem& problem, const BackwardBuffers& buffers, BackwardTask task,
                          const float* query_gradient) {
  with_element(problem.element_type, [&]<class Element>(Element) {
    View row{const_cast<float*>(query_gradient), query_gradient_stride(problem)};
    for (int member = 0; member < problem.group_size(); ++member) {
      const Head<Element> target(buffers.d_query, problem.query_layout(), task.batch,
                                 task.key_head * problem.group_size() + member);
      for (int query = 0; query < problem.queries; ++query, row = row.from(1)) {
        target.write(query, row, problem.query_gradient_scale());
      }
    }
  });
}

}  // namespace

#define JAX_ATTN_DEFINE_KERNELS_FOR(name) \
  const Kernels name##_kernels { #name, forward, backward, store_query_gradient }
#define JAX_ATTN_DEFINE_KERNELS(name) JAX_ATTN_DEFINE_KERNELS_FOR(name)
JAX_ATTN_DEFINE_KERNELS(JAX_ATTN_INSTRUCTION_SET);

}  // namespace jax_attn::cpu
