// Tile sizes of the decoding kernel. docs/architecture.md explains the loop that they shape.
#pragma once

#include <type_traits>

#include "core/decoding.h"
#include "cuda/sm80/config.h"

namespace jax_attn::decoding {

// A crew is the warps that work on one key head. Each holds 16 rows, and most groups have no more.
inline constexpr int kNarrowWarps = 1, kWideWarps = 4;

template <class MathT, int kWarpsT, int kHeadSizeT>
struct Tiles {
  using Math = MathT;
  using Element = typename Math::Element;
  using Scores = warp::Accumulator<kKeyTile>;

  static constexpr int kHeadSize = kHeadSizeT;
  static constexpr int kWarps = kWarpsT, kThreads = kWarps * warp::kThreads;
  static constexpr int kRows = kWarps * warp::kRows;

  // About 64 KB in flight for each multiprocessor is enough, and more is no faster.
  static constexpr int kStages = kWarps == kWideWarps || kHeadSize * sizeof(Element) < 256 ? 3 : 2;

  // On a multiprocessor, as the registers allow.
  static constexpr int kResidentCrews = kWarps == kNarrowWarps ? 8 : kHeadSize > 128 ? 2 : 3;
  static constexpr int kMostBlockCrews = kWarps == kNarrowWarps ? 4 : 1;

  // A head smaller than its tile loads with zeros.
  static bool serves(const Problem& problem) { return problem.widest_head() <= kHeadSize; }
};

template <class Math, int kWarps, class Visit>
void with_head_size(const Problem& problem, Visit visit) {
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
