// The Hopper backward pass without atomics: one kernel for dK and dV, and one for dQ. The second
// computes the scores and dP again, which makes seven products instead of five.
#include "cuda/sm90/backward_launch.h"

namespace jax_attn::sm90 {
namespace {

template <class Element, class KeyTiles, class QueryTiles>
void launch(BackwardCall call) {
  BackwardCall keys = call;
  const auto scratch = keys.take_scratch<KeyTiles>();
  int* const claimed = keys.launch_prologue<Element, KeyTiles>(scratch);
  keys.launch_main<Element, KeyTiles>(
      scratch, {keys.plan_work<KeyTiles>(call.problem.group_size()), claimed});

  const gpu::WorkList queries = call.plan_work<QueryTiles>(1);
  call.launch_main<Element, QueryTiles>({}, share_out(queries, call.context));
}

}  // namespace

void backward_reproducibly(BackwardCall call) {
  with_narrow_element(call.problem.element_type, [&]<class Element>(Element) {
    gpu::with_first_serving<
        Kernel<KeyGradients<Backward64>>, Kernel<KeyGradients<Backward64Lean>, gpu::General>,
        Kernel<KeyGradients<Backward128>>, Kernel<KeyGradients<Backward128>, gpu::General>>(
        call.problem, [&]<class Tiles>(Tiles) {
          launch<Element, Tiles, Kernel<QueryGradient<Tiles::kHeadSize>, typename Tiles::Features>>(
              call);
        });
  });
}

}  // namespace jax_attn::sm90
