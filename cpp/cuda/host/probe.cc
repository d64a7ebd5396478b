#include <algorithm>
#include <stdexcept>

#include "cuda/host/probe.h"

namespace jax_attn::cuda {

namespace {

using probes::Exp2;
using probes::Exp2Form;
using probes::Exp2Probe;

const std::type_info& kernel_of(Exp2Form form) {
  if (form == Exp2Form::kFloat32) return typeid(Exp2<Exp2Form::kFloat32>);
  if (form == Exp2Form::kBFloat16) return typeid(Exp2<Exp2Form::kBFloat16>);
  if (form == Exp2Form::kBFloat16Pair) return typeid(Exp2<Exp2Form::kBFloat16Pair>);
  if (form == Exp2Form::kPolynomial) return typeid(Exp2<Exp2Form::kPolynomial>);
  throw std::invalid_argument("there is no such form of the exponential");
}

}  // namespace

void run_probe(const Exp2Probe& probe, DeviceStream stream) {
  const LoadedKernel& kernel = stream.load(kernel_of(probe.form));
  const bool is_narrow = probe.form == Exp2Form::kBFloat16 || probe.form == Exp2Form::kBFloat16Pair;
  if (is_narrow && kernel.architecture < kSm90)
    throw std::invalid_argument("exponentials in bfloat16 need compute capability 9.0 or later");
  stream.fill_with_zeros(probe.cycles, Exp2Probe::kMaxBlocks * sizeof(uint32_t));
  stream.launch(kernel,
                {.blocks = std::min(stream.device().multiprocessors, Exp2Probe::kMaxBlocks),
                 .threads = Exp2Probe::kThreads,
                 .storages = stream.device().block_shared_bytes},
                &probe);
}

}  // namespace jax_attn::cuda
