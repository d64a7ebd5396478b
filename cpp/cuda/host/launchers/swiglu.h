// The first of the two launches of adaln_swiglu, for a weight that has a scale for each block.
#pragma once

#include "cuda/device/sm100/swiglu/config.h"
#include "cuda/host/context.h"

namespace jax_attn::cuda {

// Takes room from the workspace, and enqueues the kernel that fills it.
template <class Element>
sm100::ScaledActivations activate_in_blocks(const SwigluCall& call, const float* gains,
                                            Context& context) {
  const int64_t bytes = int64_t{call.rows} * call.channels * kElementBits<Element> / 8;
  const int64_t tiles = int64_t{ceil_div(call.rows, ScaleTile::kRows)} *
                        ScaleTile::across(call.channels, kScaledBlock<Element>);
  const sm100::ScaledActivations target{context.workspace.take<uint8_t>(bytes),
                                        context.workspace.take<ScaleTile>(tiles)};
  context.launch<sm100::ActivateInBlocks<Element>>(call.rows, {call, gains, target});
  return target;
}

}  // namespace jax_attn::cuda
