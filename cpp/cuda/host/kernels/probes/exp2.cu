#include <algorithm>
#include <stdexcept>

#include "cuda/device/entry.h"
#include "cuda/device/probes/exp2.h"
#include "cuda/host/probe.h"

namespace jax_attn::cuda {

namespace {

using probes::Exp2;
using probes::Exp2Form;
using probes::Exp2Probe;
using Entry = void (*)(Exp2Probe);

Entry since_hopper(Entry kernel) {
  if (was_compiled_for_hopper_or_later(kernel)) return kernel;
  throw std::invalid_argument("exponentials in bfloat16 need compute capability 9.0 or later");
}

Entry kernel_of(Exp2Form form) {
  if (form == Exp2Form::kFloat32) return entry<Exp2<Exp2Form::kFloat32>>;
  if (form == Exp2Form::kBFloat16) return since_hopper(entry<Exp2<Exp2Form::kBFloat16>>);
  if (form == Exp2Form::kBFloat16Pair) return since_hopper(entry<Exp2<Exp2Form::kBFloat16Pair>>);
  if (form == Exp2Form::kPolynomial) return entry<Exp2<Exp2Form::kPolynomial>>;
  throw std::invalid_argument("there is no such form of the exponential");
}

}  // namespace

void run_probe(const Exp2Probe& probe, const Device& device, cudaStream_t stream) {
  DeviceStream(stream).fill_with_zeros(probe.cycles, Exp2Probe::kMaxBlocks * sizeof(uint32_t));
  // All of the shared memory, which is not used, keeps a second block off a multiprocessor.
  launch("the microbenchmark of exponentials", kernel_of(probe.form),
         {.blocks = std::min(device.multiprocessors, Exp2Probe::kMaxBlocks),
          .threads = Exp2Probe::kThreads,
          .shared_bytes = device.block_shared_bytes},
         stream, probe);
}

}  // namespace jax_attn::cuda
