// The launches of adaln_swiglu: the activations, and then the product.

#include <type_traits>

#include "cuda/device/sm90/swiglu/config.h"
#include "cuda/host/launchers/launchers.h"
#include "cuda/host/launchers/swiglu.h"

namespace jax_attn::cuda {

namespace {

template <class Element>
swiglu::Activations activate(const SwigluCall& call, Context& context) {
  const swiglu::Activations activations{
      context.workspace.take<Element>(int64_t{call.rows} * call.channels),
      std::is_same_v<Element, Float8> ? context.workspace.take<float>(call.rows) : nullptr};
  context.launch<swiglu::Activate<Element>>(call.rows, {call, activations});
  return activations;
}

// Both families take tiles of 128 by 128 in pairs, and 128 bytes of each row in a step.
template <class Element>
struct Product {
  static constexpr int kTile = 128, kDepth = tma::kPanelRowBytes * 8 / kElementBits<Element>;
  static_assert(kTile == sm100::kTile && kTile == sm90::SwigluTiles::kRows &&
                kTile == sm90::SwigluTiles::kColumns);

  const SwigluCall& call;
  const Context& context;

  int64_t row_bytes() const { return int64_t{call.channels} * kElementBits<Element> / 8; }

  // TMA counts in 16-bit elements.
  int width() const { return row_bytes() / tma::kElementBytes; }

  TensorMap activation_map(const void* values) const {
    return context.tensor_map({values, {1, call.rows, 1, width()}, kTile});
  }

  TensorMap weight_map() const {
    return std::is_same_v<Element, BFloat16>
               ? context.tensor_map({call.weight, {1, call.channels, 2, call.columns}, kDepth})
               : context.tensor_map({call.weight, {2, call.columns, 1, width()}, kTile});
  }

  // A band's activations may take a part of L2, of which each half keeps a copy of its own. Where
  // no band fits, several pairs still share each tile of weights.
  PairSchedule schedule(int row_tiles) const {
    constexpr int kMinBandPairs = 4;
    const int band_pairs =
        greater<int64_t>(context.device.l2_bytes / 3 / (2 * kTile * row_bytes()), kMinBandPairs);
    return PairSchedule::make(row_tiles, ceil_div(call.columns, kTile), band_pairs);
  }
};

template <class Element>
void launch_on_sm90(const SwigluCall& call, Context context) {
  int* const counter = context.cleared(context.workspace.take<int>(1));
  const swiglu::Activations activations = activate<Element>(call, context);
  const Product<Element> product{call, context};
  const PairSchedule schedule = product.schedule(ceil_div(call.rows, product.kTile));
  context.launch_persistent<sm90::Swiglu<Element>>(
      schedule.size(), {product.activation_map(activations.values), product.weight_map(), call,
                        activations.scales, schedule, counter});
}

template <class Element>
void launch_on_sm100(const SwigluCall& call, BlockScales weight, Context context) {
  const Product<Element> product{call, context};
  const int row_tiles = ceil_div(call.rows, product.kTile);
  // The two blocks of a pair always share their weights, so no row of tiles may be odd.
  sm100::SwigluParams params{.weight = product.weight_map(),
                             .call = call,
                             .gains = weight.gains,
                             .schedule = product.schedule(round_up(row_tiles, 2))};
  if constexpr (kScaledBlock<Element> == 0) {
    const swiglu::Activations activations = activate<Element>(call, context);
    params.activations = product.activation_map(activations.values);
    params.row_scales = activations.scales;
  } else {
    const sm100::ScaledActivations activations =
        activate_in_blocks<Element>(call, weight.gains, context);
    const int length = ScaleTile::across(call.channels, kScaledBlock<Element>) * sizeof(ScaleTile) /
                       tma::kPanelRowBytes;
    const auto scale_map = [&](const ScaleTile* tiles, int tiles_of_rows) {
      return context.tensor_map({.data = tiles,
                                 .layout = {tiles_of_rows, length, 1, tma::kPanelColumns},
                                 .rows = sm100::SwigluTiles<Element>::kScaleRows,
                                 .is_swizzled = false});
    };
    params.activations = product.activation_map(activations.values);
    params.activation_scales = scale_map(activations.scales, row_tiles);
    params.weight_scales = scale_map(weight.tiles, 2 * ceil_div(call.columns, product.kTile));
  }
  context.launch_persistent<sm100::Swiglu<Element>>(params.schedule.size(), params);
}

}  // namespace

void sm90_swiglu(const SwigluCall& call, Context context) {
  call.format == WeightFormat::kFloat8 ? launch_on_sm90<Float8>(call, context)
                                       : launch_on_sm90<BFloat16>(call, context);
}

void sm100_swiglu(const SwigluCall& call, BlockScales weight, Context context) {
  switch (call.format) {
    case WeightFormat::kBFloat16:
      return launch_on_sm100<BFloat16>(call, weight, context);
    case WeightFormat::kFloat8:
      return launch_on_sm100<Float8>(call, weight, context);
    case WeightFormat::kMxFloat8:
      return launch_on_sm100<MxFloat8>(call, weight, context);
    case WeightFormat::kNvFloat4:
      return launch_on_sm100<NvFloat4>(call, weight, context);
  }
}

}  // namespace jax_attn::cuda
