// The Blackwell kernels of adaln_swiglu: their tiles and their parameters.
#pragma once

#include <type_traits>

#include "core/swiglu.h"
#include "cuda/device/sm100/config.h"
#include "cuda/device/swiglu/config.h"

namespace jax_attn::sm100 {

// A pair has 256 rows. The first block gives 128 columns of the gate, and the second the same of
// the up projection. A stage has 128 bytes of each row.
template <class ElementT>
struct SwigluTiles {
  using Element = ElementT;
  static constexpr int kBlocks = 2, kWidth = kBlocks * kTile;
  static constexpr int kDepth = kPanelRowBytes * 8 / kElementBits<Element>;
  static constexpr bool kIsQuantised = !std::is_same_v<Element, BFloat16>;

  // For a stage's terms of 128 rows.
  static constexpr int kScaleTiles =
      kScaledBlock<Element> ? kDepth / kScaledBlock<Element> / ScaleTile::kBlocks : 0;
  static constexpr int kScaleRows = kScaleTiles * sizeof(ScaleTile) / kPanelRowBytes;  // for TMA
  static constexpr int kStages = kScaleTiles > 1 ? 5 : 6;

  // The scales leave no room for a second result.
  static constexpr int kResults = kScaleTiles ? 1 : 2, kScalesColumn = kResults * kWidth;

  using Weights = std::conditional_t<kIsQuantised, TileRows<kTile>, TileColumns<kDepth, kTile>>;
  using Step = Product<Element, kBlocks, kBlocks * kTile, kWidth, kDepth, TileRows<kTile>, Weights>;
};

struct SwigluParams {
  TensorMap activations, weight;
  TensorMap activation_scales, weight_scales;  // of blocks
  SwigluCall call;
  const float* row_scales;  // in FP8
  const float* gains;       // in NVFP4
  PairSchedule schedule;
};

// Two groups for the epilogue, each with half of the columns, and then single warps.
struct SwigluRoles {
  static constexpr int kMatrixWarp = 2 * kGroupWarps, kLoadingWarp = kMatrixWarp + 1;
  static constexpr int kThreads = (kLoadingWarp + 1) * warp::kThreads;
};

template <class Tiles>
struct SwigluStorage;

template <class Element>
struct Swiglu : Kernel<SwigluParams, SwigluStorage<SwigluTiles<Element>>, SwigluRoles::kThreads, 1,
                       SwigluTiles<Element>::kBlocks> {};

// The activations for a weight that has a scale for each block.
struct ScaledActivations {
  uint8_t* values;    // (rows, channels)
  ScaleTile* scales;  // (tiles of rows, tiles of blocks); rows past the last are not written
};

struct QuantiserParams {
  SwigluCall call;
  const float* gains;
  ScaledActivations target;
};

template <class Element>
struct ActivateInBlocks
    : Kernel<QuantiserParams, swiglu::Storage, swiglu::kThreads, swiglu::kResidentBlocks> {};

}  // namespace jax_attn::sm100
