// The CUDA module's own host code, for a stand-in driver: call_without_xla IMAGES
//
// XLA gives a handler a stream only on a real GPU. This makes two forward calls without it: a long
// one, whose blocks work in pairs, and one that decodes, whose merge starts early.
#include "cuda/host/plan.h"
#include "cuda/host/runtime.h"

using namespace jax_attn;

int main(int, char** arguments) {
  cuda::use_images_in(arguments[1]);
  cuda::DeviceStream stream(nullptr, 0);
  for (const int queries : {8192, 1}) {
    Problem problem{};
    problem.element_type = ElementType::kBFloat16;
    problem.batch = problem.key_batch = problem.key_sharers = 1;
    problem.queries = queries, problem.keys = 8192;
    problem.query_heads = problem.key_heads = 33;
    problem.head_size = problem.value_head_size = 128;
    problem.static_scale = 0.1f, problem.static_lower = -8192, problem.static_upper = 8192;
    cuda::run(problem, ForwardBuffers{},
              {stream.device(), cuda::kNoneChosen, &stream, gpu::Workspace::unlimited()})
        .require_kernel();
  }
}
