// Tile sizes of the decoding kernel. docs/architecture.md explains the loop that they shape.
#pragma once

#include <cstdlib>
#include <type_traits>

#include "core/decoding.h"
#include "cuda/sm80/config.h"

namespace jax_attn::decoding {

// A warp holds 16 rows. Most groups have no more, and then a block is one warp that waits for
// nobody. Otherwise four warps share each tile of keys.
inline constexpr int kNarrowWarps = 1, kWideWarps = 4;

template <class MathT, int kWarps, int kHeadSizeT, int kStagesT = 3>
struct Tiles {
  using Math = MathT;
  using Element = typename Math::Element;
  using Scores = warp::Accumulator<kKeyTile>;

  static constexpr int kHeadSize = kHeadSizeT;
  static constexpr int kThreads = kWarps * warp::kThreads, kRows = kWarps * warp::kRows;
  static constexpr int kStages = kHeadSize * sizeof(Element) > 512 ? 2 : kStagesT;

  // More would add parts to merge, and no bandwidth.
  static constexpr int kResidentBlocks = kWarps == kNarrowWarps ? 8 : kHeadSize > 128 ? 2 : 3;

  // A head smaller than its tile loads with zeros.
  static bool serves(const Problem& problem) { return problem.widest_head() <= kHeadSize; }
};

template <class Math, int kWarps, class Visit>
void with_head_size(const Problem& problem, Visit visit) {
  if constexpr (kWarps == 1 && std::is_same_v<typename Math::Element, BFloat16>) {
    if (const char* knob = getenv("KNOB_STAGES")) {
      if (*knob == '2') return visit(Tiles<Math, 1, 128, 2>{});
      if (*knob == '4') return visit(Tiles<Math, 1, 128, 4>{});
      if (*knob == '6') return visit(Tiles<Math, 1, 128, 6>{});
    }
  }
  gpu::with_first_serving<Tiles<Math, kWarps, 64>, Tiles<Math, kWarps, 128>,
                          Tiles<Math, kWarps, 256>>(problem, visit);
}

// Calls `visit` with a value of the problem's Tiles.
template <class Visit>
void with_tiles(const Problem& problem, Visit visit) {
  sm80::with_arithmetic(problem, [&]<class Math>(Math) {
    if constexpr (!std::is_same_v<typename Math::Element, float>) {
      if (problem.queries * problem.group_size() > kNarrowWarps * warp::kRows) {
        return with_head_size<Math, kWideWarps>(problem, visit);
      }
    }
    with_head_size<Math, kNarrowWarps>(problem, visit);
  });
}

}  // namespace jax_attn::decoding
