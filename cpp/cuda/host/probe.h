// Launches the microbenchmark of exponentials, which no public function uses and so has no plan.
#pragma once

#include "cuda/device/probes/config.h"
#include "cuda/host/runtime.h"

namespace jax_attn::cuda {

void run_probe(const probes::Exp2Probe& probe, DeviceStream stream);

}  // namespace jax_attn::cuda
