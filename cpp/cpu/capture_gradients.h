// The gradients of a score function's captures, from one strip of keys of one head. It recomputes
// the gradient of their logits.
#pragma once

#include "cpu/softmax_gradient.h"

namespace jax_attn::cpu {
namespace {

template <class Element>
class CaptureGradientSum {
 public:
  CaptureGradientSum(const BackwardCall& call, const HeldTile& tile, int head)
      : call_(call),
        problem_(call.problem),
        sequence_(tile.sequence),
        head_(head),
        keys_(tile.rows.intersect({0, sequence_.live(Side::kKeys)})),
        query_(kStreamTile, problem_.head_size),
        d_out_(kStreamTile, problem_.value_head_size),
        key_(problem_.head_size, kStripSize),
        value_(problem_.value_head_size, kStripSize),
        scores_(kStreamTile, kStripSize),
        weights_(kStreamTile, kStripSize),
        d_logits_(kStreamTile, kStripSize) {}

  void run() {
    const SequenceHeads<Element> heads{problem_, sequence_, head_};
    heads.like_key(call_.buffers.key).read(keys_, key_.transposed());
    heads.like_value(call_.buffers.value).read(keys_, value_.transposed());
    const Interval seen = call_.queries.seen_by(problem_, sequence_, keys_);
    for (int first = seen.begin; first < seen.end; first += kStreamTile) {
      const Interval queries = Interval::of_size(first, kStreamTile).intersect(seen);
      const ScoreBlock block(problem_, sequence_, head_, Side::kKeys, keys_, queries);
      if (block.is_empty()) continue;
      heads.like_query(call_.buffers.query).read(queries, query_);
      heads.like_out(call_.buffers.d_out).read(queries, d_out_);
      multiply<Into::kOverwrite>(weights_, query_, key_,
                                 {queries.size(), keys_.size(), problem_.head_size});
      multiply<Into::kOverwrite>(d_logits_, d_out_, value_,
                                 {queries.size(), keys_.size(), problem_.value_head_size});
      differentiate_softmax(call_, block, weights_, d_logits_, scores_);
      scatter(block);
    }
  }

 private:
  void scatter(const ScoreBlock& block) const {
    Interpreter values = block.interpreter(problem_.score_function);
    for (int row = 0; row < block.streamed().size(); ++row) {
      const int query = block.streamed().begin + row;
      const float error =
          CentredRow(problem_, call_.buffers, sequence_, head_, query).delta_error();
      float* const d_logits = d_logits_.at(row, 0);
      for (int key = 0; key < keys_.size(); ++key) d_logits[key] -= error * *weights_.at(row, key);
      values.run(query, scores_.at(row, 0), problem_.scale(sequence_.batch));
      for (int i = 0; i < values.program().header.partials; ++i)
        scatter_row(values, values.program().partials[i], d_logits);
    }
  }

  // Each run of equal indices is summed first. A derivative may be NaN where nothing is seen.
  void scatter_row(const Interpreter& values, Program::Partial partial,
                   const float* d_logits) const {
    const Instruction& load = values.program().instructions[partial.load];
    const Capture& capture = problem_.score_function.captures[load.capture()];
    const auto index = [&](int key) { return values.get<int>(load.index(), key); };
    float sum = 0.0f;
    for (int key = 0; key < keys_.size(); ++key) {
      if (d_logits[key] != 0.0f) sum += d_logits[key] * values.get<float>(partial.derivative, key);
      if (sum == 0.0f || (key + 1 < keys_.size() && index(key + 1) == index(key))) continue;
      add_atomically(
          call_.buffers.d_captures[load.capture()] + capture.offset(sequence_.batch, index(key)),
          sum / call_.buffers.gain(sequence_.batch));
      sum = 0.0f;
    }
  }

  static void add_atomically(float* target, float value) {
    float before = 0.0f, after = value;  // a guess, which the exchange corrects
    while (!__atomic_compare_exchange(target, &before, &after, true, __ATOMIC_RELAXED,
                                      __ATOMIC_RELAXED))
      after = before + value;
  }

  const BackwardCall& call_;
  const Problem& problem_;
  const Sequence& sequence_;
  const int head_;
  const Interval keys_;
  Matrix query_;
  Matrix d_out_;
  Matrix key_;
  Matrix value_;
  Matrix scores_;
  Matrix weights_;
  Matrix d_logits_;
};

}  // namespace
}  // namespace jax_attn::cpu
