// The CPU backward kernel. A key is a vector lane, and queries stream past.
#pragma once

#include "core/softmax.h"
#include "core/tiling.h"
#include "cpu/kernels.h"
#include "cpu/strips.h"

namespace jax_attn::cpu {
namespace {

// sum(out * d_out) - d_lse for each live query of each head of a task's group.
template <class Element>
void compute_deltas(const Problem& problem, const BackwardBuffers& buffers, BackwardTask task,
                    View deltas) {
  const Matrix out_row(1, problem.value_head_size), d_out_row(1, problem.value_head_size);
  const int live_queries = problem.visibility(task.batch).rows;
  for (int member = 0; member < problem.group_size(); ++member) {
    const int head = task.key_head * problem.group_size() + member;
    const Head<Element> out(buffers.out, problem.out_layout(), task.batch, head);
    const Head<Element> d_out(buffers.d_out, problem.out_layout(), task.batch, head);
    for (int query = 0; query < live_queries; ++query) {
      const int64_t offset = problem.lse_offset(task.batch, head, query);
      // The cotangent of an empty row's -inf may well be NaN, and must not spread.
      if (buffers.lse[offset] == -kInfinity) continue;
      out.read(Interval::of_size(query, 1), out_row);
      d_out.read(Interval::of_size(query, 1), d_out_row);
      Floats sums{};
      for (int i = 0; i < problem.value_head_size; i += kLanes) {
        sums += load(out_row.at(0, i)) * load(d_out_row.at(0, i));
      }
      float delta = 0.0f;
      for (int lane = 0; lane < kLanes; ++lane) delta += sums[lane];
      *deltas.at(member, query) = delta - (buffers.d_lse ? buffers.d_lse[offset] : 0.0f);
    }
  }
}

template <class Element>
class BackwardTile {
 public:
  BackwardTile(const Problem& problem, const BackwardBuffers& buffers, BackwardTask task,
               Interval keys)
      : problem_(problem),
        buffers_(buffers),
        task_(task),
        visibility_(problem.visibility(task.batch).transposed()),
        scale_(problem.scale(task.batch)),
        keys_(keys.intersect({0, problem.keys})),
        live_(keys_.intersect(visibility_.live_rows())),
        seen_(visibility_.seen_by_any(live_)),
        key_rows_(live_.size(), problem.head_size),
        key_(live_.size(), problem.head_size),
        value_(live_.size(), problem.value_head_size),
        d_key_(live_.size(), problem.head_size),
        d_value_(live_.size(), problem.value_head_size),
        query_(lesser(seen_.size(), kStreamTile), problem.head_size),
        d_out_(lesser(seen_.size(), kStreamTile), problem.value_head_size),
        weights_(lesser(seen_.size(), kStreamTile), kStripSize),
        d_scores_(lesser(seen_.size(), kStreamTile), kStripSize) {}

  // Both arguments have the group's heads for their first axis.
  void run(View deltas, float* query_gradient) {
    const Head<Element> key = key_head(buffers_.key, problem_.key_layout());
    key.read(live_, key_rows_);
    key_.read(key, live_);
    value_.read(key_head(buffers_.value, problem_.value_layout()), live_);

    const int64_t stride = query_gradient_stride(problem_);
    for (int member = 0; member < problem_.group_size(); ++member) {
      const int head = task_.key_head * problem_.group_size() + member;
      sweep_queries(head, {buffers_.lse + problem_.lse_offset(task_.batch, head, 0),
                           deltas.at(member, 0),
                           {query_gradient + member * stride * problem_.queries, stride}});
    }
    store_gradient(key_head(buffers_.d_key, problem_.key_layout()), d_key_, scale_);
    store_gradient(key_head(buffers_.d_value, problem_.value_layout()), d_value_, 1.0f);
  }

 private:
  struct PerQuery {
    const float* lse;
    const float* delta;
    View gradient;
  };

  Head<Element> key_head(const void* array, Layout layout) const {
    return {array, layout, task_.batch, task_.key_head};
  }

  void sweep_queries(int head, PerQuery per_query) {
    const Head<Element> query(buffers_.query, problem_.query_layout(), task_.batch, head);
    const Head<Element> d_out(buffers_.d_out, problem_.out_layout(), task_.batch, head);
    const Tiling tiling{visibility_.columns, kStreamTile};
    const Interval tiles = tiling.tiles_over(seen_);
    for (int tile = tiles.begin; tile < tiles.end; ++tile) {
      const Interval queries = tiling.span(tile).intersect(seen_);
      query.read(queries, query_);
      d_out.read(queries, d_out_);
      for_each_strip(live_,
                     [&](int index, Interval strip) { step(index, strip, queries, per_query); });
    }
  }

  void step(int index, Interval strip, Interval loaded_queries, PerQuery per_query) {
    const Interval queries = loaded_queries.intersect(visibility_.seen_by_any(strip));
    if (queries.empty()) return;
    const View query = query_.from(queries.begin - loaded_queries.begin);
    const View d_out = d_out_.from(queries.begin - loaded_queries.begin);
    const int rows = queries.size(), keys = strip.size();
    const int head_size = problem_.head_size, value_size = problem_.value_head_size;

    multiply<Into::kOverwrite>(weights_, query, key_[index], {rows, keys, head_size});
    multiply<Into::kOverwrite>(d_scores_, d_out, value_[index], {rows, keys, value_size});
    differentiate_softmax(queries, keys, per_query);
    mask(weights_, visibility_, strip, queries, 0.0f);
    mask(d_scores_, visibility_, strip, queries, 0.0f);

    multiply<Into::kAccumulate>(d_value_[index], d_out.transposed(), weights_,
                                {value_size, keys, rows});
    multiply<Into::kAccumulate>(d_key_[index], query.transposed(), d_scores_,
                                {head_size, keys, rows});
    multiply<Into::kAccumulate>(per_query.gradient.from(queries.begin), d_scores_,
                                key_rows_.from(index * kStripSize), {rows, head_size, keys});
  }

  void differentiate_softmax(Interval queries, int keys, PerQuery per_query) {
    const float factor = scale_ * kLog2E;
    for (int row = 0; row < queries.size(); ++row) {
      const float normaliser = log2_normaliser(per_query.lse[queries.begin + row]);
      const float delta = per_query.delta[queries.begin + row];
      float* const weights = weights_.at(row, 0);
      float* const d_scores = d_scores_.at(row, 0);
      for (int key = 0; key < keys; key += kLanes) {
        const Floats weight = exp2(load(weights + key) * factor - normaliser);
        store(weights + key, weight);
        store(d_scores + key, weight * (load(d_scores + key) - delta));
      }
    }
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

  const Problem& problem_;
  const BackwardBuffers& buffers_;
  const BackwardTask task_;
  const Visibility visibility_;  // transposed: its rows are keys
  const float scale_;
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
};

}  // namespace
}  // namespace jax_attn::cpu
