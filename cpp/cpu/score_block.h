// The scores of one strip against some streamed positions, as a Tile of core/score_hook.h.
#pragma once

#include "core/coverage.h"
#include "core/problem.h"
#include "cpu/interpreter.h"
#include "cpu/matrix.h"
#include "cpu/softmax.h"

namespace jax_attn::cpu {
namespace {

// Every view of its scores has the streamed positions for rows, and the strip's for lanes.
class ScoreBlock {
 public:
  ScoreBlock(const Problem& problem, const Sequence& sequence, int head, Side lanes, Interval strip,
             Interval streamed)
      : problem(problem),
        sequence_(sequence),
        head_(head),
        lanes_(lanes),
        strip_(strip),
        streamed_(streamed),
        pattern_(find_pattern()) {}

  const Problem& problem;

  bool is_empty() const { return !pattern_.shown; }
  const Sequence& sequence() const { return sequence_; }
  int head() const { return head_; }
  Interval strip() const { return strip_; }
  Interval streamed() const { return streamed_; }

  template <class Visit>
  void for_each_score(View scores, Visit visit) const {
    for_each_query(scores, [&](int query, View row) {
      for (int i = 0; i < keys().size(); ++i)
        visit(*row.at(0, i), ScoreIndex{sequence_.batch, head_, query, keys().begin + i});
    });
  }

  template <bool>
  void tanh(View scores, float slope) const {
    take_tanh(scores, streamed_.size(), strip_.size(), slope);
  }

  // score -> score * scale + bias.
  void add_bias(View scores, float scale) const {
    const Broadcast& shape = problem.bias.shape;
    with_element(problem.bias.type, [&]<class Stored>(Stored) {
      const Stored* const plane = static_cast<const Stored*>(problem.bias.data) +
                                  shape.plane_offset(sequence_.batch, head_);
      for_each_query(scores, [&](int query, View row) {
        const Stored* const bias = plane + int64_t{query} * shape.row_stride();
        for (int i = 0; i < keys().size(); ++i) {
          float& score = *row.at(0, i);
          score = score * scale + widen(bias[(keys().begin + i) * shape.column_stride()]);
        }
      });
    });
  }

  Interpreter interpreter(const Function& function) const {
    return strip_interpreter(function, sequence_, head_, lanes_, strip_);
  }

  template <class>
  void apply_function(View scores, float factor) const {
    interpreter(problem.score_function).apply(scores, streamed_, factor);
  }

  // The masks write straight into the scores.
  struct Hiding {
    View scores;
    float replacement;
  };

  void hide(View scores, float replacement) const {
    hide_outside_band(scores, replacement);
    Hiding hiding{scores, replacement};
    if (pattern_.hidden) Hook::visible(*this, hiding);
  }

  void keep_unmasked(Hiding hiding) const { hide_by_mask(hiding.scores, hiding.replacement); }

  template <class>
  void keep_by_function(Hiding hiding) const {
    Interpreter mask = interpreter(problem.mask_function);
    for (int row = 0; row < streamed_.size(); ++row) {
      mask.run(streamed_.begin + row);
      float* const values = hiding.scores.at(row, 0);
      for (int lane = 0, lanes = strip_.size(); lane < lanes; ++lane)
        values[lane] = mask.result<bool>(lane) ? values[lane] : hiding.replacement;
    }
  }

  void keep_own_segment(Hiding hiding) const {
    keep_pairs(hiding.scores, problem.segments(sequence_, lanes_),
               problem.segments(sequence_, other(lanes_)), hiding.replacement,
               [](int a, int b) { return a == b; });
  }

  void drop(View weights) const {
    keep_pairs(weights, problem.dropout_words(sequence_, head_, lanes_),
               problem.dropout_words(sequence_, head_, other(lanes_)), 0.0f,
               [dropout = problem.dropout](uint32_t a, uint32_t b) { return dropout.keeps(a, b); });
  }

 private:
  Interval queries() const { return lanes_ == Side::kQueries ? strip_ : streamed_; }
  Interval keys() const { return lanes_ == Side::kQueries ? streamed_ : strip_; }

  Coverage find_pattern() const {
    if (strip_.empty() || streamed_.empty()) return {};
    Coverage coverage = Coverage::full();
    if (problem.query_segments) {
      coverage =
          SegmentSummary::over(problem.segments(sequence_, Side::kQueries), queries())
              .against(SegmentSummary::over(problem.segments(sequence_, Side::kKeys), keys()));
    }
    if (!coverage.shown) return coverage;
    if (problem.blocks)
      return coverage.both(block_coverage(problem.blocks, sequence_, head_, queries(), keys()));
    if (!problem.mask) return coverage.both({true, bool(problem.mask_function)});
    Coverage masked;
    for (int query = queries().begin; query < queries().end; ++query) {
      masked = masked.with_part(mask_coverage(problem.mask, sequence_, head_, query, keys()));
    }
    return coverage.both(masked);
  }

  // Calls `visit(query, its scores as a row)`.
  template <class Visit>
  JAX_ATTN_INLINE void for_each_query(View scores, Visit visit) const {
    const View by_query = lanes_ == Side::kQueries ? scores.transposed() : scores;
    for (int i = 0; i < queries().size(); ++i) visit(queries().begin + i, by_query.from(i));
  }

  void hide_outside_band(View scores, float replacement) const {
    const Visibility band = sequence_.with_rows(lanes_);
    if (band.seen_by_all(strip_).contains(streamed_)) return;
    for (int row = 0; row < streamed_.size(); ++row) {
      const Interval seen =
          band.transposed().seen_by(streamed_.begin + row).relative_to(strip_.begin);
      for (int first = 0; first < strip_.size(); first += kLanes) {
        const Ints lane = lane_indices() + first;
        float* const values = scores.at(row, first);
        store(values,
              ((lane >= seen.begin) & (lane < seen.end)) ? load(values) : splat(replacement));
      }
    }
  }

  void hide_by_mask(View scores, float replacement) const {
    for_each_query(scores, [&](int query, View row) {
      const BitMask::Row bits = problem.mask.first_row(sequence_.batch, head_).down(query);
      for (int first = 0; first < keys().size(); first += kWordBits) {
        uint32_t hidden =
            ~bits.from(keys().begin + first) & low_bits(lesser(keys().size() - first, kWordBits));
        for (; hidden != 0; hidden &= hidden - 1)
          *row.at(0, first + __builtin_ctz(hidden)) = replacement;
      }
    });
  }

  template <class T, class Test>
  JAX_ATTN_INLINE void keep_pairs(View scores, const T* of_lanes, const T* of_rows,
                                  float replacement, Test keeps) const {
    for (int row = 0; row < streamed_.size(); ++row) {
      float* const values = scores.at(row, 0);
      const T own = of_rows[streamed_.begin + row];
      for (int lane = 0, lanes = strip_.size(); lane < lanes; ++lane) {
        values[lane] = keeps(own, of_lanes[strip_.begin + lane]) ? values[lane] : replacement;
      }
    }
  }

  const Sequence& sequence_;
  const int head_;
  const Side lanes_;
  const Interval strip_;
  const Interval streamed_;
  const Coverage pattern_;
};

}  // namespace
}  // namespace jax_attn::cpu
