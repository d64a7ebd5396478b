// Two forward blocks that see the same keys form a cluster, and each reads half of them for both.
//
// That saves no cycles. But it halves the traffic from L2, and a GPU at its power limit turns that
// into a faster clock: 2 to 5% on long sequences.
#pragma once

#include <cstdint>

#include "core/problem.h"
#include "cuda/sm90/cluster_queue.h"
#include "gpu/work_list.h"

namespace jax_attn::sm90 {

// Every item has keys, so their stages keep the two producers within a few items of each other.
using PairQueue = ClusterQueue<2, 8>;

// How far the second block's share of an item lies from the first's: a tile of queries, or a head.
struct Pairing {
  int rows = 0;
  int heads = 0;

  // For blocks that hold `tile` queries each. It is false where no pairing pays.
  static Pairing choose(const Problem& problem, int tile, int multiprocessors) {
    const int64_t items =
        int64_t{problem.batch} * problem.query_heads * ceil_div(problem.queries, tile);
    if (multiprocessors < 2 || items < kFewestWaves * multiprocessors) return {};
    if (!has_keys_for_every_query(problem) || typical_keys(problem, tile) < kFewestKeys) return {};

    // Heads of a group see just the same keys, but only rows can have their last wave split.
    // Taller items move the tiles of keys, and so the last bits.
    const double waste = scores_computed(problem, 2 * tile) / scores_computed(problem, tile) - 1;
    if (waste > 0 && problem.group_size() % 2 == 0) return {.heads = 1};
    return {.rows = waste <= kMostWaste && !problem.reproducible ? tile : 0};
  }

  explicit operator bool() const { return rows + heads > 0; }

  JAX_ATTN_INLINE gpu::TileShape shape_of_item(gpu::TileShape of_block) const {
    return {of_block.side, of_block.held + rows, of_block.streamed};
  }
  JAX_ATTN_INLINE int heads_per_item() const { return 1 + heads; }

  JAX_ATTN_INLINE gpu::Plan share_of(gpu::Plan item, int rank) const {
    item.head += rank * heads;
    item.steps >>= heads;
    item.first_row += rank * rows;
    if (item.is_part()) item.first_partial_row += rank * rows;
    return item;
  }

 private:
  // Shorter work does not reach the power limit, and loses 1 or 2% to waiting for a partner.
  static constexpr int kFewestWaves = 2, kFewestKeys = 1024;
  static constexpr double kMostWaste = 0.02;

  static bool has_keys_for_every_query(const Problem& problem) {
    if (problem.is_packed() || problem.query_lengths || problem.key_lengths || problem.bands) {
      return false;
    }
    const Visibility band = problem.static_visibility();
    return !band.seen_by(0).empty() && !band.seen_by(band.rows - 1).empty();
  }

  // That a tile in the middle visits.
  static int typical_keys(const Problem& problem, int tile) {
    const Interval rows = Interval::of_size((problem.queries - tile) / 2, tile);
    return problem.static_visibility().seen_by_any(rows).size();
  }

  // Of one head, hidden or not.
  static double scores_computed(const Problem& problem, int tile) {
    return double(round_up(problem.queries, tile)) * typical_keys(problem, tile);
  }
};

}  // namespace jax_attn::sm90
