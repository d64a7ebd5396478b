// The CPU backward kernel. A key is a vector lane, and queries stream past.
#pragma once

#include "core/tiling.h"
#include "cpu/kernels.h"
#include "cpu/softmax_gradient.h"
#include "cpu/strips.h"

namespace jax_attn::cpu {
namespace {

template <class Element>
class BackwardTile {
 public:
  BackwardTile(const BackwardCall& call, const BackwardTask& task, Interval keys)
      : call_(call),
        problem_(call.problem),
        sequence_(task.sequence),
        first_head_(task.key_head * problem_.group_size()),
        visibility_(sequence_.with_rows(Side::kKeys)),
        keys_(keys.intersect({0, sequence_.keys.size()})),
        live_(keys_.intersect(visibility_.live_rows())),
        seen_(call.queries.seen_by(problem_, sequence_, live_)),
        key_rows_(live_.size(), problem_.head_size),
        key_(live_.size(), problem_.head_size),
        value_(live_.size(), problem_.value_head_size),
        d_key_(live_.size(), problem_.head_size),
        d_value_(live_.size(), problem_.value_head_size),
        query_(lesser(seen_.size(), kStreamTile), problem_.head_size),
        d_out_(lesser(seen_.size(), kStreamTile), problem_.value_head_size),
        weights_(lesser(seen_.size(), kStreamTile), kStripSize),
        d_scores_(lesser(seen_.size(), kStreamTile), kStripSize),
        slopes_(Hook::is_nonlinear(problem_) ? lesser(seen_.size(), kStreamTile) : 0, kStripSize) {}

  void run(float* query_gradient) {
    const BackwardBuffers& buffers = call_.buffers;
    const SequenceHeads<Element> heads{problem_, sequence_, first_head_};
    heads.like_key(buffers.key).read(live_, key_rows_);
    key_.read(heads.like_key(buffers.key), live_);
    value_.read(heads.like_value(buffers.value), live_);

    const int64_t stride = query_gradient_stride(problem_);
    for (int member = 0; member < problem_.group_size(); ++member) {
      stream_queries(first_head_ + member,
                     {query_gradient + member * stride * sequence_.queries.size(), stride});
    }
    store_gradient(heads.like_key_gradient(buffers.d_key), d_key_,
                   problem_.scale(sequence_.batch) / buffers.gain(sequence_.batch));
    store_gradient(heads.like_value_gradient(buffers.d_value), d_value_, problem_.dropout.gain);
  }

 private:
  void stream_queries(int head, View d_query) {
    const SequenceHeads<Element> heads{problem_, sequence_, head};
    const Tiling tiling{visibility_.columns, kStreamTile};
    const Interval tiles = tiling.tiles_over(seen_);
    for (int tile = tiles.begin; tile < tiles.end; ++tile) {
      const Interval queries = tiling.span(tile).intersect(seen_);
      bool is_loaded = false;
      for_each_strip(live_, [&](int index, Interval strip) {
        const ScoreBlock block(problem_, sequence_, head, Side::kKeys, strip,
                               queries.intersect(visibility_.seen_by_any(strip)));
        if (block.is_empty()) return;
        if (!is_loaded) {
          heads.like_query(call_.buffers.query).read(queries, query_);
          heads.like_out(call_.buffers.d_out).read(queries, d_out_);
          is_loaded = true;
        }
        step(index, block, block.streamed().begin - queries.begin, d_query);
      });
    }
  }

  void step(int index, const ScoreBlock& block, int skipped_queries, View d_query) {
    const View query = query_.from(skipped_queries), d_out = d_out_.from(skipped_queries);
    const int rows = block.streamed().size(), keys = block.strip().size();
    const int head_size = problem_.head_size, value_size = problem_.value_head_size;

    multiply<Into::kOverwrite>(weights_, query, key_[index], {rows, keys, head_size});
    multiply<Into::kOverwrite>(d_scores_, d_out, value_[index], {rows, keys, value_size});
    const View slopes = Hook::is_nonlinear(problem_) ? View(slopes_) : View{};
    differentiate_softmax(call_, block, weights_, d_scores_, slopes);
    if (problem_.features & kNonlinearFunction) take_slopes(block, weights_, slopes);
    apply_slopes_and_sum_rows(block, weights_, d_scores_, slopes,
                              d_query.from(block.streamed().begin, row_sums_column(problem_)));
    if (problem_.dropout) block.drop(weights_);

    multiply<Into::kAccumulate>(d_value_[index], d_out.transposed(), weights_,
                                {value_size, keys, rows});
    multiply<Into::kAccumulate>(d_key_[index], query.transposed(), d_scores_,
                                {head_size, keys, rows});
    multiply<Into::kAccumulate>(d_query.from(block.streamed().begin), d_scores_,
                                key_rows_.from(index * kStripSize), {rows, head_size, keys});
  }

  void store_gradient(Head<Element> target, const StripMatrices& sums, float factor) const {
    for (int key = keys_.begin; key < keys_.end; ++key) {
      if (live_.contains(key)) {
        target.write(key, sums.position(key - live_.begin), factor);
      } else {
        target.write_zeros(key);
      }
    }
  }

  const BackwardCall& call_;
  const Problem& problem_;
  const Sequence& sequence_;
  const int first_head_;
  const Visibility visibility_;  // transposed: its rows are keys
  const Interval keys_;
  const Interval live_;
  const Interval seen_;

  Matrix key_rows_;
  StripMatrices key_;
  StripMatrices value_;
  StripMatrices d_key_;
  StripMatrices d_value_;
  Matrix query_;
  Matrix d_out_;
  Matrix weights_;
  Matrix d_scores_;
  Matrix slopes_;
};

}  // namespace
}  // namespace jax_attn::cpu
