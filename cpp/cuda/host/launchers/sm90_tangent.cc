// The launch of the Hopper tangent kernel.

#include "cuda/device/sm90/tangent/config.h"
#include "cuda/host/launchers/launchers.h"
#include "cuda/host/launchers/passes.h"
#include "cuda/host/launchers/variants.h"

namespace jax_attn::cuda {

namespace {

template <class Element, class Tiles>
void launch(const Problem& problem, const TangentBuffers& buffers, Context context) {
  int* const counter = context.workspace.take<int>(1);
  const int token_bytes = 2 * (problem.head_size + problem.value_head_size) * sizeof(Element);
  const gpu::WorkList list = make_work_list(problem, {Tiles::shape(), token_bytes}, context);
  const auto maps = [&](Side side, const void* primal, const void* tangent, Layout layout) {
    const int rows = side == Side::kQueries ? Tiles::kHeld : Tiles::kStreamed;
    return sm90::DualMap{map_of(problem, side, primal, layout, rows, context),
                         map_of(problem, side, tangent, layout, rows, context)};
  };
  context.launch_persistent<sm90::Tangent<Element, Tiles>>(
      list.size(),
      {.query = maps(Side::kQueries, buffers.query, buffers.d_query, problem.query_layout()),
       .key = maps(Side::kKeys, buffers.key, buffers.d_key, problem.key_layout()),
       .value = maps(Side::kKeys, buffers.value, buffers.d_value, problem.value_layout()),
       .problem = problem,
       .buffers = buffers,
       .work = share_out(list, counter, context)});
}

}  // namespace

bool sm90_tangent(const Problem& problem, const TangentBuffers& buffers, Context context) {
  with_narrow_element(problem.element_type, [&]<class Element>(Element) {
    with_variant(
        sm90::TangentVariants{}, [&]<class Tiles>(Tiles) { return holds<Tiles>(problem); },
        [&]<class Tiles>(Tiles) { launch<Element, Tiles>(problem, buffers, context); });
  });
  return true;
}

}  // namespace jax_attn::cuda
