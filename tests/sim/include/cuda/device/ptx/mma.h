// The model of cpp/cuda/device/ptx/mma.h; see machine/mma.cc.
#pragma once

#include <cstdint>

#include "core/element.h"
#include "cuda/device/ptx/thread.h"

namespace jax_attn::sim {

template <class Element>
void mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);

}

namespace jax_attn::ptx {
using sim::mma;
}
