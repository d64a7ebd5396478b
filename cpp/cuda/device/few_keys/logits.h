// From a warp's scores to its logits.
#pragma once

#include "cuda/device/few_keys/config.h"
#include "cuda/device/scores/hook.h"

namespace jax_attn::few_keys {

// In any lane of the warp.
template <class Scores>
JAX_ATTN_DEVICE bool hides_any(warp::ElementBits kept) {
  return ptx::any_lane((~(kept.rows[0] & kept.rows[1]) & low_bits(Scores::kThreadColumns)) != 0);
}

// Afterwards a score times the remaining scale's magnitude is its logit.
template <class Scores>
JAX_ATTN_DEVICE void make_logits(Scores& scores,
                                 const warp::ScoreTile<Scores, Side::kQueries>& place,
                                 warp::ElementBits visible, float scale) {
  const Problem& problem = place.problem;
  const auto add_bias = [&](Scores& own, float factor) { warp::add_bias(own, place, factor); };
  ScoreHook<Features>::score(
      warp::hook_tile<Features>(problem, [&] { return place; }, add_bias), scores, scale);
  if (hides_any<Scores>(visible) || warp::remaining_scale<Features>(problem, scale).sign != 1.0f)
    warp::hide_scores<Features>(problem, scores, visible, scale);
}

}  // namespace jax_attn::few_keys
