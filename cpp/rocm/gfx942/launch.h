// The host's side of the gfx942 kernels.
#pragma once

#include "core/buffers.h"
#include "core/problem.h"
#include "rocm/context.h"

namespace jax_attn::gfx942 {

// Returns false, with nothing enqueued, if the call is one for `forward`.
bool try_decoding(const Problem& problem, const ForwardBuffers& buffers, Rounding rounding,
                  rocm::Context context);

void forward(const Problem& problem, const ForwardBuffers& buffers, Rounding rounding,
             rocm::Context context);
void backward(const Problem& problem, const BackwardBuffers& buffers, rocm::Context context);

}  // namespace jax_attn::gfx942
