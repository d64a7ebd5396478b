// The CPU forward kernel. A query is a vector lane, so the softmax never sums across lanes.
#pragma once

#include "core/schedule.h"
#include "core/softmax.h"
#include "core/tiling.h"
#include "cpu/strips.h"

namespace jax_attn::cpu {
namespace {

template <class Element>
class ForwardTile {
 public:
  ForwardTile(const Problem& problem, const ForwardBuffers& buffers, WorkItem work)
      : problem_(problem),
        buffers_(buffers),
        work_(work),
        visibility_(problem.visibility(work.batch)),
        factor_(problem.scale(work.batch) * kLog2E),
        queries_(
            Tiling{problem.queries, kHeldTile}.span(work.tile).intersect({0, problem.queries})),
        live_(queries_.intersect(visibility_.live_rows())),
        seen_(visibility_.seen_by_any(live_)),
        query_(live_.size(), problem.head_size),
        out_(live_.size(), problem.value_head_size),
        key_(lesser(seen_.size(), kStreamTile), problem.head_size),
        value_(lesser(seen_.size(), kStreamTile), problem.value_head_size),
        scores_(lesser(seen_.size(), kStreamTile), kStripSize) {
    for (float& maximum : maximum_) maximum = kInitialMaximum;
  }

  void run() {
    const int key_head = work_.head / problem_.group_size();
    const Head<Element> key(buffers_.key, problem_.key_layout(), work_.batch, key_head);
    const Head<Element> value(buffers_.value, problem_.value_layout(), work_.batch, key_head);
    query_.read(Head<Element>(buffers_.query, problem_.query_layout(), work_.batch, work_.head),
                live_);

    const TileWalk walk = TileWalk::over(seen_, kStreamTile);
    for (int step = 0; step < walk.steps; ++step) {
      const Interval keys = walk.span(step, kStreamTile).intersect(seen_);
      key.read(keys, key_);
      value.read(keys, value_);
      for_each_strip(live_, [&](int index, Interval strip) { attend(index, strip, keys); });
    }
    store_result();
  }

 private:
  void attend(int index, Interval strip, Interval loaded_keys) {
    const Interval keys = loaded_keys.intersect(visibility_.seen_by_any(strip));
    if (keys.empty()) return;
    const int skipped = keys.begin - loaded_keys.begin;
    multiply<Into::kOverwrite>(scores_, key_.from(skipped), query_[index],
                               {keys.size(), strip.size(), problem_.head_size});
    for_each_vector(scores_, keys.size(), strip.size(), [&](Floats x) { return x * factor_; });
    mask(scores_, visibility_, strip, keys, -kInfinity);
    for (int lane = 0; lane < strip.size(); lane += kLanes) absorb(index, lane, keys.size());
    multiply<Into::kAccumulate>(out_[index], value_.from(skipped).transposed(), scores_,
                                {problem_.value_head_size, strip.size(), keys.size()});
  }

  // Turns one vector of queries' logits into weights, and brings their output to the new maximum.
  void absorb(int strip, int lane, int keys) {
    const View logits = scores_.from(0, lane);
    const int query = strip * kStripSize + lane;
    const Floats previous = load(maximum_ + query);
    Floats largest = previous;
    for (int key = 0; key < keys; ++key) largest = maximum(largest, load(logits.at(key, 0)));

    Floats sum{};
    for_each_vector(logits, keys, kLanes, [&](Floats logit) {
      const Floats weight = exp2(logit - largest);
      sum += weight;
      return weight;
    });

    const Floats correction = exp2(previous - largest);
    store(maximum_ + query, largest);
    store(sum_ + query, load(sum_ + query) * correction + sum);
    for_each_vector(out_[strip].from(0, lane), problem_.value_head_size, kLanes,
                    [&](Floats x) { return x * correction; });
  }

  template <class Transform>
  JAX_ATTN_INLINE static void for_each_vector(View view, int rows, int columns,
                                              Transform transform) {
    for (int row = 0; row < rows; ++row) {
      float* const values = view.at(row, 0);
      for (int i = 0; i < columns; i += kLanes) store(values + i, transform(load(values + i)));
    }
  }

  void store_result() const {
    const Head<Element> out(buffers_.out, problem_.out_layout(), work_.batch, work_.head);
    float* const lse = buffers_.lse + problem_.lse_offset(work_.batch, work_.head, 0);
    for (int query = queries_.begin; query < queries_.end; ++query) {
      const int index = query - queries_.begin;
      if (!live_.contains(query) || sum_[index] == 0.0f) {
        out.write_zeros(query);
        lse[query] = -kInfinity;
      } else {
        out.write(query, out_.position(index), 1.0f / sum_[index]);
        lse[query] = (maximum_[index] + __builtin_log2(sum_[index])) / kLog2E;
      }
    }
  }

  const Problem& problem_;
  const ForwardBuffers& buffers_;
  const WorkItem work_;
  const Visibility visibility_;
  const float factor_;
  const Interval queries_;
  const Interval live_;
  const Interval seen_;

  StripMatrices query_;
  StripMatrices out_;
  Matrix key_;
  Matrix value_;
  Matrix scores_;
  float maximum_[kHeldTile];
  float sum_[kHeldTile] = {};
};

}  // namespace
}  // namespace jax_attn::cpu
