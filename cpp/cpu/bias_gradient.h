// One tile of the bias's gradient on the CPU: it recomputes the dS that add up to it.
#pragma once

#include "core/bias_gradient.h"
#include "cpu/softmax_gradient.h"

namespace jax_attn::cpu {
namespace {

template <class Element>
class BiasGradientSum {
 public:
  BiasGradientSum(const BackwardCall& call, int index)
      : call_(call),
        problem_(call.problem),
        tile_(problem_, call.buffers.d_bias, index),
        query_(kSize, problem_.head_size),
        d_out_(kSize, problem_.value_head_size),
        key_(problem_.head_size, kSize),
        value_(problem_.value_head_size, kSize),
        scores_(kSize, kSize),
        d_scores_(kSize, kSize),
        sums_(kSize, kSize) {}

  void run() {
    for (int term = tile_.terms.begin; term < tile_.terms.end; ++term) add(tile_.term(term));
    const BiasGradient& result = call_.buffers.d_bias;
    with_element(result.type, [&]<class Stored>(Stored) {
      for (int row = 0; row < tile_.rows; ++row) {
        Stored* const target =
            static_cast<Stored*>(result.data) + tile_.offset + int64_t{row} * result.shape.columns;
        for (int i = 0; i < tile_.columns; ++i) narrow(*sums_.at(row, i), target[i]);
      }
    });
  }

 private:
  static constexpr int kSize = BiasGradientTile::kSize;

  void add(ScoreCorner corner) {
    const Sequence sequence = problem_.sequence(corner.batch);
    const Interval keys =
        Interval::of_size(corner.key, kSize).intersect({0, sequence.live(Side::kKeys)});
    const Interval queries = Interval::of_size(corner.query, kSize)
                                 .intersect(sequence.with_rows(Side::kKeys).seen_by_any(keys));
    const ScoreBlock block(problem_, sequence, corner.head, Side::kKeys, keys, queries);
    if (block.is_empty()) return;

    const SequenceHeads<Element> heads{problem_, sequence, corner.head};
    heads.like_query(call_.buffers.query).read(queries, query_);
    heads.like_out(call_.buffers.d_out).read(queries, d_out_);
    heads.like_key(call_.buffers.key).read(keys, key_.transposed());
    heads.like_value(call_.buffers.value).read(keys, value_.transposed());
    multiply<Into::kOverwrite>(scores_, query_, key_,
                               {queries.size(), keys.size(), problem_.head_size});
    multiply<Into::kOverwrite>(d_scores_, d_out_, value_,
                               {queries.size(), keys.size(), problem_.value_head_size});
    differentiate_softmax(call_, block, scores_, d_scores_);

    const View sums = sums_.from(queries.begin - corner.query);
    const float factor = 1.0f / call_.buffers.gain(corner.batch);
    for (int row = 0; row < queries.size(); ++row) {
      for (int i = 0; i < keys.size(); ++i) sums.at(row, 0)[i] += d_scores_.at(row, 0)[i] * factor;
    }
  }

  const BackwardCall& call_;
  const Problem& problem_;
  const BiasGradientTile tile_;
  Matrix query_;
  Matrix d_out_;
  Matrix key_;
  Matrix value_;
  Matrix scores_;
  Matrix d_scores_;
  Matrix sums_;
};

}  // namespace
}  // namespace jax_attn::cpu
