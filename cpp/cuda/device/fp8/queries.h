// A warp's sixteen queries in FP8. Only that warp needs them, so it quantises them itself.
#pragma once

#include "core/buffers.h"
#include "core/softmax.h"
#include "cuda/device/fp8/tiles.h"
#include "cuda/device/warp/global_rows.h"

namespace jax_attn::fp8 {

using warp::kThreadRows;

// For each of a thread's rows.
struct alignas(8) RowTerms {
  float factors[kThreadRows];  // positive; with a key scale, they make scores base-2 logits
  float shifts[kThreadRows];   // what the keys' mean adds to every logit of the row
};

// `queries` has the warp's first row for its corner. The sign of `scale` goes into the operand.
template <class Element, int kHeadSize>
JAX_ATTN_DEVICE RowTerms quantise_queries(const warp::GlobalRows<const Element>& queries,
                                          const Channels<kHeadSize>& channels, float scale,
                                          warp::Operand<Float8, kHeadSize>& operand) {
  constexpr int kRun = warp::Operand<Float8, kHeadSize>::kPerRegister;
  using Wide = warp::Accumulator<kHeadSize, kRun>;
  Wide wide;
  float largest[kThreadRows] = {}, dots[kThreadRows] = {};
#pragma unroll
  for (int column = 0; column < Wide::kThreadColumns; column += kRun) {
    const int channel = Wide::first_column() + Wide::column_offset(column);
    const auto means = warp::Run<float, kRun>::at(channels.key_means + channel);
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      const auto query = warp::load_run<kRun>(queries, warp::fragment_row(row), channel);
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        wide.at(row, column + i) = query[i];
        largest[row] = ptx::max(largest[row], fabsf(query[i]));
        dots[row] = ptx::fma(query[i], means[i], dots[row]);
      }
    }
  }

  const LogitScale logit_scale = LogitScale::from(scale);
  RowTerms terms;
  float factors[kThreadRows];
#pragma unroll
  for (int row = 0; row < kThreadRows; ++row) {
    const float own_scale = scale_for(warp::quad_maximum(largest[row]));
    factors[row] = logit_scale.sign * ptx::reciprocal(own_scale);
    terms.factors[row] = own_scale * logit_scale.magnitude * kLog2E;
    terms.shifts[row] = warp::quad_sum(dots[row]) * scale;
  }
  wide.scale_rows(factors);
  operand.round_from(wide);
  return terms;
}

}  // namespace jax_attn::fp8
