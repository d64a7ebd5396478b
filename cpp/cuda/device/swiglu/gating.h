// The epilogue of the product.
#pragma once

#include "core/swiglu.h"
#include "cuda/device/warp/global_rows.h"

namespace jax_attn::swiglu {

JAX_ATTN_DEVICE float silu(float x) { return x * ptx::reciprocal(1.0f + ptx::exp2(-kLog2E * x)); }

// A warp's rows of the gate, beside the same columns of the up projection. It may overhang the
// output.
template <int kColumns>
struct RoundedTile {
  static constexpr int kSliceColumns = 16, kSlices = kColumns / kSliceColumns;

  int first_row;
  int first_column;
  warp::Operand<BFloat16, 2 * kColumns> sums;

  // With every rounding of a chain of bfloat16 operations.
  JAX_ATTN_DEVICE void store_gated(const SwigluCall& call, int slice) const {
    using Slice = warp::Accumulator<kSliceColumns>;
    const int gate = slice * Slice::kThreadColumns, up = gate + kColumns / warp::kQuadLanes;
    Slice out;
    out.for_each(
        [&](float& value, int row, int column) { value = silu(sums.at(row, gate + column)); });
    warp::Operand<BFloat16, kSliceColumns> openings;
    openings.round_from(out);
    out.for_each([&](float& value, int row, int column) {
      value = openings.at(row, column) * sums.at(row, up + column);
    });
    const warp::GlobalRows<BFloat16> whole{
        call.out, call.columns, {0, call.rows}, {0, call.columns}};
    warp::store(whole.from(first_row, first_column + slice * kSliceColumns), out);
  }
};

}  // namespace jax_attn::swiglu
