// A thread's scores for its held position and 32 streamed ones, as a Tile of core/score_hook.h.
//
// A warp's threads have neighbouring held positions and the same streamed ones, and call these
// together. A position before the sequence is hidden anyway, and reads what the first one has.
#pragma once

#include <cstdint>

#include "core/score_hook.h"
#include "cuda/device/scores/score_tile.h"
#include "cuda/device/scores/tanh.h"
#include "cuda/device/sm100/block.h"

namespace jax_attn::sm100 {

using RunScores = float[kRun];

// Where a bit is clear.
JAX_ATTN_DEVICE void replace_hidden(RunScores& values, uint32_t visible, float with) {
#pragma unroll
  for (int i = 0; i < kRun; ++i) values[i] = visible >> i & 1 ? values[i] : with;
}

template <Side kHeld>
struct ScoreRun {
  static constexpr bool kHoldsQueries = kHeld == Side::kQueries;

  const Problem& problem;
  const Sequence& sequence;
  int head;
  int held;
  int first;

  // These two give a bit for each score.
  template <class Features>
  JAX_ATTN_DEVICE uint32_t visible(bool is_partial) const {
    const Interval seen = sequence.with_rows(kHeld).seen_by(held).relative_to(first);
    uint32_t bits = bits_in<kRun>(seen);
    if (Features::may_have(kPattern | kMaskFunction) && is_partial)
      ScoreHook<Features>::visible(*this, bits);
    return bits;
  }

  template <class Features>
  JAX_ATTN_DEVICE uint32_t kept_by_dropout() const {
    if (!Features::has_dropout(problem)) return ~0u;
    const uint32_t own = of_held(problem.dropout_words(sequence, head, kHeld));
    const uint32_t streamed = of_streamed(problem.dropout_words(sequence, head, other(kHeld)));
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      ptx::set_bits_if(problem.dropout.keeps(own, ptx::shuffle(streamed, i)), bits, 1u << i);
    return bits;
  }

  // From an array with an element for each position. Lane i gets that of the i-th streamed one.
  template <class T>
  JAX_ATTN_DEVICE T of_streamed(const T* array) const {
    return ptx::load_global(array + greater(first + warp::lane(), 0));
  }

  // Of a score function, at the logits that `factor` makes of the scores.
  template <class Code>
  JAX_ATTN_DEVICE void take_slopes(const RunScores& scores, float factor, RunScores& slopes) const {
    for_each_position<Code>(problem.score_function, [&](const auto& row, int i, auto... at) {
      slopes[i] = row.slope(at..., scores[i] * factor);
    });
  }

  // The rest is for the score hook.
  template <class Visit>
  JAX_ATTN_DEVICE void for_each_score(RunScores& scores, Visit visit) const {
#pragma unroll
    for (int i = 0; i < kRun; ++i) visit(scores[i], index(i));
  }

  template <bool kHasUsualSlope>
  JAX_ATTN_DEVICE void tanh(RunScores& scores, float slope) const {
    AsTile tile{scores};
    warp::take_tanh(tile, slope);
  }

  JAX_ATTN_DEVICE void add_bias(RunScores& scores, float factor) const {
    const ElementType type = problem.bias.type;
    if (type == ElementType::kBFloat16) return add_stored<BFloat16>(scores, factor);
    if (type == ElementType::kFloat16) return add_stored<Float16>(scores, factor);
    add_stored<float>(scores, factor);
  }

  template <class Code>
  JAX_ATTN_DEVICE void apply_function(RunScores& scores, float factor) const {
    for_each_position<Code>(problem.score_function, [&](const auto& row, int i, auto... at) {
      scores[i] = row.result(at..., scores[i] * factor);
    });
  }

  template <class Code>
  JAX_ATTN_DEVICE void keep_by_function(uint32_t& bits) const {
    uint32_t shown = 0;
    for_each_position<Code>(problem.mask_function, [&](const auto& row, int i, auto... at) {
      ptx::set_bits_if(row.result(at..., 0.0f), shown, 1u << i);
    });
    bits &= shown;
  }

  // Each lane loads one of the ids, and there is a vote for each id that the warp's own rows have.
  JAX_ATTN_DEVICE void keep_own_segment(uint32_t& bits) const {
    const int32_t own = of_held(problem.segments(sequence, kHeld));
    const int32_t streamed = of_streamed(problem.segments(sequence, other(kHeld)));
    for (uint32_t lanes_left = ~0u; lanes_left != 0;) {
      const int32_t id = ptx::shuffle(own, warp::kThreads - 1 - leading_zeros(lanes_left));
      const uint32_t matches = ptx::ballot(streamed == id);
      if (own == id) bits &= matches;
      lanes_left &= ~ptx::ballot(own == id);
    }
  }

  // The mask's words run along the keys. Where those are held, a lane reads the warp's for one
  // query.
  JAX_ATTN_DEVICE void keep_unmasked(uint32_t& bits) const {
    const BitMask::Row top = problem.mask.first_row(sequence.batch, head);
    if constexpr (kHoldsQueries) {
      bits &= top.down(greater(held, 0)).from(first);
    } else {
      const int lane = warp::lane();
      bits &= warp::transpose_bits(top.down(greater(first + lane, 0)).from(held - lane));
    }
  }

 private:
  // As scores/tanh.h takes them.
  struct AsTile {
    RunScores& scores;

    template <class Visit>
    JAX_ATTN_DEVICE void for_each(Visit visit) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) visit(scores[i], i / 2 % warp::kThreadRows, i);
    }

    JAX_ATTN_DEVICE void pin() {
      for_each([](float& score, int, int) { ptx::pin(score); });
    }
  };

  JAX_ATTN_DEVICE ScoreIndex index(int i) const {
    return kHoldsQueries ? ScoreIndex{sequence.batch, head, held, first + i}
                         : ScoreIndex{sequence.batch, head, first + i, held};
  }

  template <class T>
  JAX_ATTN_DEVICE T of_held(const T* array) const {
    return ptx::load_global(array + greater(held, 0));
  }

  // Calls `visit(the function's row, i, streamed position, distance)`; see scores/function.h.
  template <class Code, class Visit>
  JAX_ATTN_DEVICE void for_each_position(const Function& function, Visit visit) const {
    const warp::PlacedFunction placed(function, sequence.batch, sequence.queries.begin);
    const auto row = placed.row<Code, kHeld>(index(0));
    const ScoreIndex start = placed.moved(index(0));
    const int distance = op::sub_s32(start.query, start.key);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      visit(row, i, op::add_s32(kHoldsQueries ? start.key : start.query, i),
            op::add_s32(distance, kHoldsQueries ? -i : i));
    }
  }

  // A query's keys come 16 bytes at a time where they are aligned. A key's queries come one by one,
  // but then the warp's loads lie side by side.
  template <class Stored>
  JAX_ATTN_DEVICE void add_stored(RunScores& scores, float factor) const {
    constexpr int kLength = warp::kChunkElements<Stored>;
    const Broadcast& shape = problem.bias.shape;
    const int held_stride = kHoldsQueries ? shape.row_stride() : shape.column_stride();
    const int stride = kHoldsQueries ? shape.column_stride() : shape.row_stride();
    const Stored* own = static_cast<const Stored*>(problem.bias.data) +
                        shape.plane_offset(sequence.batch, head) +
                        int64_t{greater(held, 0)} * held_stride + int64_t{first} * stride;
    if (kHoldsQueries && first >= 0 && (shape.columns | first) % kLength == 0) {
      const auto bias = warp::Run<Stored, kRun>::at(own);
#pragma unroll
      for (int i = 0; i < kRun; ++i) scores[i] = ptx::fma(scores[i], factor, bias[i]);
      return;
    }
    ptx::pin(own);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const uint32_t bits = first >= -i ? ptx::load_global_bits(own + int64_t{stride} * i) : 0;
      scores[i] = ptx::fma(scores[i], factor, warp::unpack<Stored>(&bits, 0));
    }
  }
};

}  // namespace jax_attn::sm100
