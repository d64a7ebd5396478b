// Tile sizes of the portable kernels. docs/architecture.md explains the loops that they shape.
#pragma once

#include <type_traits>

#include "core/problem.h"
#include "cuda/warp/fragment.h"
#include "gpu/work_list.h"

namespace jax_attn::sm80 {

// What the smallest of the GPUs gives a block. The larger ones hold two.
inline constexpr int kMaxSharedBytes = 99 * 1024;

// float32 goes through the tensor cores as TF32 or, if `kSplit`, as two TF32 terms.
template <class ElementT, bool kSplitT = false>
struct Arithmetic {
  using Element = ElementT;
  static constexpr bool kSplit = kSplitT;
};

enum class Pass { kForward, kQueryGradient, kKeyGradient };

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
  if (row_bytes <= 64) return {4, 2, 32, 2, 1, 3};
  if (row_bytes <= 256) return {4, 2, 32};
  if (row_bytes <= 384) return {4, 1, 32};
  return row_bytes <= 512 ? Geometry{4, 1, 16} : Geometry{2, 1, 16, 1};
}

constexpr Geometry key_gradient_geometry(int row_bytes, int channels) {
  const int channel_warps = channels > 192 ? 2 : 1;
  if (row_bytes <= 64) return {4, 1, 64, 2, 1, 3};
  if (row_bytes <= 128) return {4, 2, 32};
  if (row_bytes <= 256) return {4, 1, 64};
  if (row_bytes <= 384) return {4, 1, 32};
  return row_bytes <= 512 ? Geometry{4, 1, 16, 2, channel_warps, 1}
                          : Geometry{2, 1, 16, 1, channel_warps};
}

template <Pass kPass, class MathT, int kHeadSizeT, int kValueSizeT = kHeadSizeT>
struct Tiles {
  using Math = MathT;
  using Element = typename Math::Element;
  static constexpr int kHeadSize = kHeadSizeT, kValueSize = kValueSizeT;
  static constexpr Side kSide = kPass == Pass::kKeyGradient ? Side::kKeys : Side::kQueries;

  static constexpr int kRowBytes = kHeadSize * sizeof(Element);
  static constexpr Geometry kGeometry =
      kPass == Pass::kForward         ? forward_geometry(kRowBytes)
      : kPass == Pass::kQueryGradient ? query_gradient_geometry(kRowBytes)
                                      : key_gradient_geometry(kRowBytes, kHeadSize);

  static constexpr int kRowWarps = kGeometry.row_warps, kChannelWarps = kGeometry.channel_warps;
  static constexpr int kFragments = kGeometry.fragments, kStages = kGeometry.stages;
  static constexpr int kResidentBlocks = kGeometry.resident_blocks;
  static constexpr int kThreads = kRowWarps * kChannelWarps * warp::kThreads;
  static constexpr int kWarpRows = kFragments * warp::kRows;
  static constexpr int kHeld = kRowWarps * kWarpRows, kStreamed = kGeometry.streamed;

  // Streamed rows are permuted as they are loaded, so that a thread's columns come in long runs.
  using Scores = warp::Accumulator<kStreamed, lesser(8, kStreamed / warp::kQuadLanes)>;

  JAX_ATTN_INLINE static constexpr gpu::TileShape shape() { return {kSide, kHeld, kStreamed}; }
};

// Calls `visit` with a value of the problem's Arithmetic.
template <class Visit>
void with_arithmetic(const Problem& problem, Visit visit) {
  if (problem.element_type == ElementType::kFloat32 && problem.full_precision) {
    return visit(Arithmetic<float, true>{});
  }
  with_element(problem.element_type, [&]<class Element>(Element) { visit(Arithmetic<Element>{}); });
}

// Calls `visit` with a value of the smallest Tiles that hold the heads. The rest loads as zeros.
template <Pass kPass, class Visit>
void with_tiles(const Problem& problem, Visit visit) {
  with_arithmetic(problem, [&]<class Math>(Math) {
    const int widest = problem.widest_head();
    if constexpr (!std::is_same_v<typename Math::Element, float>) {
      if (widest <= 32) return visit(Tiles<kPass, Math, 32>{});
      if (128 < widest && widest <= 192 && problem.value_head_size <= 128) {
        return visit(Tiles<kPass, Math, 192, 128>{});
      }
    }
    if (widest <= 64) return visit(Tiles<kPass, Math, 64>{});
    if (widest <= 128) return visit(Tiles<kPass, Math, 128>{});
    visit(Tiles<kPass, Math, 256>{});
  });
}

}  // namespace jax_attn::sm80
