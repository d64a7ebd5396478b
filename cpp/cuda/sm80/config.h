// Tile sizes of the portable kernels. docs/architecture.md explains the loops that they shape.
#pragma once

#include <type_traits>

#include "core/problem.h"
#include "cuda/warp/fragment.h"
#include "gpu/features.h"
#include "gpu/work_list.h"

namespace jax_attn::sm80 {

// What a block may have on every GPU, and on the A100 and those that have more.
inline constexpr int kSmallSharedBytes = 99 * 1024, kLargeSharedBytes = 163 * 1024;

// float32 goes through the tensor cores as TF32 or, if `kSplit`, as two TF32 terms.
template <class ElementT, bool kSplitT = false>
struct Arithmetic {
  using Element = ElementT;
  static constexpr bool kSplit = kSplitT;
};

enum class Pass { kForward, kQueryGradient, kKeyGradient, kAllGradients, kAllGradientsLarge };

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

constexpr Geometry geometry_of(Pass pass, int row_bytes, int channels) {
  if (pass == Pass::kForward) return forward_geometry(row_bytes);
  if (pass == Pass::kQueryGradient) return query_gradient_geometry(row_bytes);
  if (pass == Pass::kKeyGradient) return key_gradient_geometry(row_bytes, channels);
  return all_gradients_geometry(row_bytes, pass == Pass::kAllGradientsLarge);
}

inline constexpr int kMaxStagedBiasHeadSize = 64;

template <Pass kPass, class MathT, class FeaturesT, int kHeadSizeT, int kValueSizeT = kHeadSizeT>
struct Tiles {
  using Math = MathT;
  using Features = FeaturesT;
  static constexpr bool kStagesBias = std::is_same_v<Features, gpu::Biased>;
  static constexpr bool kSplitsTail =
      kPass == Pass::kForward && std::is_same_v<Features, gpu::Patterned>;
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

  // A head smaller than its tile loads with zeros.
  static bool serves(const Problem& problem) {
    return problem.head_size <= kHeadSize && problem.value_head_size <= kValueSize &&
           Features::serves(problem) && (!kStagesBias || problem.has_aligned_bias());
  }
};

// Calls `visit` with a value of the problem's Arithmetic.
template <class Visit>
void with_arithmetic(const Problem& problem, Visit visit) {
  if (problem.element_type == ElementType::kFloat32) {
    return problem.full_precision ? visit(Arithmetic<float, true>{}) : visit(Arithmetic<float>{});
  }
  with_narrow_element(problem.element_type,
                      [&]<class Element>(Element) { visit(Arithmetic<Element>{}); });
}

// Calls `visit` with a value of the problem's Tiles.
template <Pass kPass, class Visit>
void with_tiles(const Problem& problem, Visit visit) {
  using gpu::Biased, gpu::General, gpu::Patterned;
  with_arithmetic(problem, [&]<class Math>(Math) {
    if constexpr (Math::kSplit) {
      gpu::with_first_serving<Tiles<kPass, Math, General, 64>, Tiles<kPass, Math, General, 128>,
                              Tiles<kPass, Math, General, 256>>(problem, visit);
    } else if constexpr (std::is_same_v<typename Math::Element, float>) {
      gpu::with_first_serving<Tiles<kPass, Math, Patterned, 64>, Tiles<kPass, Math, General, 64>,
                              Tiles<kPass, Math, Patterned, 128>, Tiles<kPass, Math, General, 128>,
                              Tiles<kPass, Math, General, 256>>(problem, visit);
    } else if constexpr (kPass != Pass::kForward) {
      gpu::with_first_serving<Tiles<kPass, Math, General, 64>, Tiles<kPass, Math, General, 128>,
                              Tiles<kPass, Math, Patterned, 192, 128>,
                              Tiles<kPass, Math, General, 256>>(problem, visit);
    } else {
      gpu::with_first_serving<
          Tiles<kPass, Math, Patterned, 32>, Tiles<kPass, Math, Biased, 32>,
          Tiles<kPass, Math, Patterned, 64>, Tiles<kPass, Math, Biased, kMaxStagedBiasHeadSize>,
          Tiles<kPass, Math, General, 64>, Tiles<kPass, Math, Patterned, 128>,
          Tiles<kPass, Math, General, 128>, Tiles<kPass, Math, Patterned, 192, 128>,
          Tiles<kPass, Math, General, 256>>(problem, visit);
    }
  });
}

// Likewise for the kernel that gives all gradients, if any such Tiles serve the problem.
template <class Visit>
void with_tiles_for_all_gradients(const Problem& problem, int shared_bytes, Visit visit) {
  using gpu::Biased, gpu::Patterned;
  constexpr Pass kPass = Pass::kAllGradients;
  with_arithmetic(problem, [&]<class Math>(Math) {
    if constexpr (!std::is_same_v<typename Math::Element, float>) {
      const auto visit_if_it_serves = [&]<class Candidate>(Candidate candidate) {
        const bool serves = Candidate::serves(problem) && Candidate::kSharedBytes <= shared_bytes;
        if (serves) visit(candidate);
        return serves;
      };
      visit_if_it_serves(Tiles<kPass, Math, Patterned, 32>{}) ||
          visit_if_it_serves(Tiles<kPass, Math, Biased, 32>{}) ||
          visit_if_it_serves(Tiles<kPass, Math, Patterned, 64>{}) ||
          visit_if_it_serves(Tiles<kPass, Math, Biased, kMaxStagedBiasHeadSize>{}) ||
          visit_if_it_serves(Tiles<Pass::kAllGradientsLarge, Math, Patterned, 128>{}) ||
          visit_if_it_serves(Tiles<kPass, Math, Patterned, 128>{});
    }
  });
}

}  // namespace jax_attn::sm80
