// The portable kernels, for every GPU since Ampere: their tiles and their parameters.
// docs/architecture.md explains the loops that they shape.
#pragma once

#include "core/feature_sets.h"
#include "core/partial_results.h"
#include "cuda/device/kernel.h"
#include "cuda/device/mma/config.h"
#include "cuda/device/passes/config.h"
#include "cuda/device/warp/sizes.h"
#include "gpu/work_list.h"

#include <type_traits>

namespace jax_attn::sm80 {

using namespace mma;

enum class Pass {
  kForward,
  kQueryGradient,
  kKeyGradient,
  kAllGradients,
  kAllGradientsLarge,
  kCaptureGradients,
  kTangent
};

// Shared memory bounds the tiles by the bytes of a row, and the registers by its channels. Two
// fragments a warp halve the reads of streamed tiles, which are what mma.sync waits for.
struct Geometry {
  int row_warps;
  int fragments;  // of 16 held rows, in each warp
  int streamed;
  int stages = 2;
  int channel_warps = 1;  // that compute the same scores, and share out the result's channels
  int resident_blocks = 2;
};

constexpr Geometry forward_geometry(int row_bytes) {
  if (row_bytes <= 64) return {4, 2, 64, 2, 1, 3};
  if (row_bytes <= 256) return {4, 2, 64};
  if (row_bytes <= 384) return {4, 2, 32};
  return row_bytes <= 512 ? Geometry{4, 1, 32} : Geometry{2, 1, 16};
}

constexpr Geometry query_gradient_geometry(int row_bytes) {
  if (row_bytes <= 256) return {4, 2, 32};
  if (row_bytes <= 384) return {4, 1, 32};
  return row_bytes <= 512 ? Geometry{4, 1, 16} : Geometry{2, 1, 16, 1};
}

constexpr Geometry key_gradient_geometry(int row_bytes, int channels) {
  const int channel_warps = channels > 192 ? 2 : 1;
  if (row_bytes <= 64) return {4, 2, 32, 2, 1, 3};
  if (row_bytes <= 128) return {4, 2, 32};
  if (row_bytes <= 256) return {4, 1, 64};
  if (row_bytes <= 384) return {4, 1, 32};
  return row_bytes <= 512 ? Geometry{4, 1, 16, 2, channel_warps, 1}
                          : Geometry{2, 1, 16, 1, channel_warps};
}

// The more keys a block holds, the fewer additions to dQ there are.
constexpr Geometry all_gradients_geometry(int row_bytes, bool is_large) {
  if (row_bytes <= 128) return key_gradient_geometry(row_bytes, 0);
  return is_large ? Geometry{8, 1, 64, 2, 1, 1} : Geometry{4, 1, 32};
}

// These leave shared memory to the sums.
constexpr Geometry capture_gradients_geometry(int row_bytes) {
  return row_bytes <= 256 ? Geometry{4, 1, 32} : Geometry{2, 1, 16, row_bytes <= 512 ? 2 : 1};
}

// Every tile comes with its tangent.
constexpr Geometry tangent_geometry(int row_bytes) {
  return row_bytes <= 256 ? Geometry{4, 1, 256 * 32 / row_bytes} : Geometry{2, 1, 16};
}

constexpr Geometry geometry_of(Pass pass, int row_bytes, int channels) {
  if (pass == Pass::kCaptureGradients) return capture_gradients_geometry(row_bytes);
  if (pass == Pass::kTangent) return tangent_geometry(row_bytes);
  if (pass == Pass::kForward) return forward_geometry(row_bytes);
  if (pass == Pass::kQueryGradient) return query_gradient_geometry(row_bytes);
  if (pass == Pass::kKeyGradient) return key_gradient_geometry(row_bytes, channels);
  return all_gradients_geometry(row_bytes, pass == Pass::kAllGradientsLarge);
}

template <Pass kPass, class MathT, class FeaturesT, int kHeadSizeT, int kValueSizeT = kHeadSizeT>
struct Tiles {
  using Math = MathT;
  using Features = FeaturesT;
  static constexpr bool kStagesBias = std::is_same_v<Features, Biased>;
  static constexpr bool kSplitsTail =
      kPass == Pass::kForward && std::is_same_v<Features, Patterned>;
  using Element = typename Math::Element;
  static constexpr int kHeadSize = kHeadSizeT, kValueSize = kValueSizeT;
  static constexpr bool kSumsQueries =
      kPass == Pass::kAllGradients || kPass == Pass::kAllGradientsLarge;
  static constexpr Side kSide =
      kSumsQueries || kPass == Pass::kKeyGradient ? Side::kKeys : Side::kQueries;
  static constexpr int kSharedBytes =
      kPass == Pass::kAllGradientsLarge ? kLargeSharedBytes : kSmallSharedBytes;

  static constexpr Geometry kGeometry = geometry_of(kPass, kHeadSize * sizeof(Element), kHeadSize);

  static constexpr int kRowWarps = kGeometry.row_warps, kChannelWarps = kGeometry.channel_warps;
  static constexpr int kFragments = kGeometry.fragments, kStages = kGeometry.stages;
  static constexpr int kResidentBlocks = kGeometry.resident_blocks;
  static constexpr int kThreads = kRowWarps * kChannelWarps * warp::kThreads;
  static constexpr int kWarpRows = kFragments * warp::kRows;
  static constexpr int kHeld = kRowWarps * kWarpRows, kStreamed = kGeometry.streamed;

  // Streamed rows are permuted as they are loaded, so that a thread's columns come in long runs. A
  // staged bias comes through ldmatrix, in the instruction's own order.
  using Scores =
      warp::Accumulator<kStreamed, kStagesBias ? 2 : lesser(8, kStreamed / warp::kQuadLanes)>;

  JAX_ATTN_INLINE static constexpr gpu::TileShape shape() { return {kSide, kHeld, kStreamed}; }
};

// The variants of each kernel, of which a call takes the first that fits it. A head smaller than
// its tile loads with zeros.
template <Pass kPass, class Math>
JAX_ATTN_INLINE constexpr auto variants_of() {
  if constexpr (kPass == Pass::kTangent) {
    return TypeList<Tiles<kPass, Math, Patterned, 64>, Tiles<kPass, Math, Patterned, 128>>{};
  } else if constexpr (Math::kSplit) {
    return TypeList<Tiles<kPass, Math, General, 64>, Tiles<kPass, Math, General, 128>,
                    Tiles<kPass, Math, General, 256>>{};
  } else if constexpr (std::is_same_v<typename Math::Element, float>) {
    return TypeList<Tiles<kPass, Math, Patterned, 64>, Tiles<kPass, Math, General, 64>,
                    Tiles<kPass, Math, Patterned, 128>, Tiles<kPass, Math, General, 128>,
                    Tiles<kPass, Math, General, 256>>{};
  } else if constexpr (kPass == Pass::kForward) {
    return TypeList<Tiles<kPass, Math, Patterned, 32>, Tiles<kPass, Math, Biased, 32>,
                    Tiles<kPass, Math, Patterned, 64>, Tiles<kPass, Math, Biased, 64>,
                    Tiles<kPass, Math, General, 64>, Tiles<kPass, Math, Patterned, 128>,
                    Tiles<kPass, Math, General, 128>, Tiles<kPass, Math, Patterned, 192, 128>,
                    Tiles<kPass, Math, General, 256>>{};
  } else if constexpr (kPass == Pass::kAllGradients) {
    return TypeList<Tiles<kPass, Math, Patterned, 32>, Tiles<kPass, Math, Biased, 32>,
                    Tiles<kPass, Math, Patterned, 64>, Tiles<kPass, Math, Biased, 64>,
                    Tiles<Pass::kAllGradientsLarge, Math, Patterned, 128>,
                    Tiles<kPass, Math, Patterned, 128>>{};
  } else {
    return TypeList<Tiles<kPass, Math, General, 64>, Tiles<kPass, Math, General, 128>,
                    Tiles<kPass, Math, Patterned, 192, 128>, Tiles<kPass, Math, General, 256>>{};
  }
}

template <Pass kPass, class Math>
JAX_ATTN_INLINE constexpr auto per_call_variants_of() {
  if constexpr (kPass == Pass::kAllGradients) {
    return TypeList<Tiles<kPass, Math, PerCall, 64>,
                    Tiles<Pass::kAllGradientsLarge, Math, PerCall, 128>,
                    Tiles<kPass, Math, PerCall, 128>>{};
  } else {
    return TypeList<Tiles<kPass, Math, PerCall, 64>, Tiles<kPass, Math, PerCall, 128>,
                    Tiles<kPass, Math, PerCall, 256>>{};
  }
}

struct ForwardParams {
  Problem problem;
  ForwardBuffers buffers;
  gpu::WorkList work;
  PartialResults partials;
};

template <class Tiles>
struct ForwardStorage;

template <class Tiles>
struct Forward
    : Kernel<ForwardParams, ForwardStorage<Tiles>, Tiles::kThreads, Tiles::kResidentBlocks> {
  // Without a staged bias. The plan needs this to know how many blocks run at once.
  static constexpr int kSharedBytes =
      round_up<int>((Tiles::kHeld * Tiles::kHeadSize +
                     Tiles::kStages * Tiles::kStreamed * (Tiles::kHeadSize + Tiles::kValueSize)) *
                            sizeof(typename Tiles::Element) +
                        sizeof(gpu::Task),
                    kStorageAlignment);
};

// dQ in float32, by fragments of 16 queries; see query_sums.h.
struct QuerySumArray {
  using Fragments = RowGroups<warp::kRows>;

  float* data;
  Fragments fragments;
};

template <class Tiles>
struct BackwardParams {
  Problem problem;
  BackwardBuffers buffers;
  passes::StatisticsArrays statistics;
  gpu::WorkList work;
  OnlyIf<Tiles::kSumsQueries, QuerySumArray> query_sums;
};

template <class Tiles>
struct BackwardStorage;

template <class Tiles>
struct Backward : Kernel<BackwardParams<Tiles>, BackwardStorage<Tiles>, Tiles::kThreads,
                         Tiles::kResidentBlocks> {};

template <class Tiles>
struct CaptureStorage;

template <class Tiles>
struct SumCaptureGradients : Kernel<BackwardParams<Tiles>, CaptureStorage<Tiles>, Tiles::kThreads,
                                    Tiles::kResidentBlocks> {};

struct TangentParams {
  Problem problem;
  TangentBuffers buffers;
  gpu::WorkList work;
};

template <class Tiles>
struct TangentStorage;

template <class Tiles>
struct Tangent
    : Kernel<TangentParams, TangentStorage<Tiles>, Tiles::kThreads, Tiles::kResidentBlocks> {};

struct FinishParams {
  Problem problem;
  QuerySumArray sums;
  BackwardBuffers buffers;
  int slots;  // of queries, live or not
};

template <class Tiles>
struct FinishQueryGradient : Kernel<FinishParams, void, Tiles::kThreads> {};

}  // namespace jax_attn::sm80
