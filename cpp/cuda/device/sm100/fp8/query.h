// One thread's query in FP8. Only its own block needs it, so that thread quantises it.
#pragma once

#include "core/softmax.h"
#include "cuda/device/fp8/tiles.h"
#include "cuda/device/sm100/block.h"
#include "cuda/device/warp/global_rows.h"

namespace jax_attn::sm100 {

struct RowTerms {
  float factor;  // positive; it makes scores base-2 logits, in FP8 with a tile's key scale
  float shift;   // what the keys' mean adds to every logit
};

// Of the first of `queries`. The sign of `scale` goes into the operand.
template <class Element, int kHead>
JAX_ATTN_DEVICE RowTerms quantise_query(const warp::GlobalRows<const Element>& queries,
                                        const fp8::Channels<kHead>& channels, float scale,
                                        fp8::Matrix<kTile, kHead>& operand) {
  constexpr int kTerms = warp::kChunkElements<Element>;
  warp::Run<Element, kTerms> query[kHead / kTerms];
  float largest = 0.0f, dot = 0.0f;
#pragma unroll
  for (int run = 0; run < kHead / kTerms; ++run) {
    query[run] = warp::load_run<kTerms>(queries, 0, run * kTerms);
    const auto means = warp::Run<float, kTerms>::at(channels.key_means + run * kTerms);
#pragma unroll
    for (int i = 0; i < kTerms; ++i) {
      largest = ptx::max(largest, fabsf(query[run][i]));
      dot = ptx::fma(query[run][i], means[i], dot);
    }
  }

  const LogitScale logit_scale = LogitScale::from(scale);
  const float unit = fp8::scale_for(largest), factor = logit_scale.sign * ptx::reciprocal(unit);
  const auto word = [&](int first) {
    const auto term = [&](int i) { return query[first / kTerms][first % kTerms + i] * factor; };
    return ptx::pack_float8(term(0), term(1), term(2), term(3));
  };
#pragma unroll
  for (int i = 0; i < kHead; i += fp8::kChunkTerms) {
    operand.chunks[i / fp8::kChunkTerms][own_lane()] = {word(i), word(i + 4), word(i + 8),
                                                        word(i + 12)};
  }
  return {unit * logit_scale.magnitude * kLog2E, dot * scale};
}

}  // namespace jax_attn::sm100
