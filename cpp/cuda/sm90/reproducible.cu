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
  keys.launch_main<Element, KeyTiles>(scratch, {keys.plan_work<KeyTiles>(call.problem.group_size()), claimed});

  const gpu::WorkList queries = call.plan_work<QueryTiles>(1);
  call.launch_main<Element, QueryTiles>({}, share_out(queries, call.context));
}

template <class Element, class Tiles>
auto with_features(const Problem& problem) {
  using Queries = QueryGradient<Tiles::kHeadSize>;
  return problem.acts_on_single_scores() ? &launch<Element, KeyGradients<General<Tiles>>, General<Queries>>
                                         : &launch<Element, KeyGradients<Tiles>, Queries>;
}

template <class Element>
auto choose_launcher(const Problem& problem) {
  return fits<Backward64>(problem) ? with_features<Element, Backward64>(problem)
                                   : with_features<Element, Backward128>(problem);
}

}  // namespace

void backward_reproducibly(BackwardCall call) {
  const Problem& problem = call.problem;
  const auto launcher = problem.element_type == ElementType::kBFloat16
                            ? choose_launcher<BFloat16>(problem)
                            : choose_launcher<Float16>(problem);
  launcher(call);
}

}  // namespace jax_attn::sm90
