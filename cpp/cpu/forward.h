// The CPU forward kernel. A query is a vector lane, so the softmax never sums across lanes.
#pragma once

#include "core/buffers.h"
#include "core/slots.h"
#include "core/softmax.h"
#include "cpu/score_block.h"
#include "cpu/segment_index.h"
#include "cpu/strips.h"

namespace jax_attn::cpu {
namespace {

template <class Element>
class ForwardTile {
 public:
  ForwardTile(const Problem& problem, const ForwardBuffers& buffers, const SegmentIndex& keys,
              const HeldTile& tile, int head)
      : problem_(problem),
        buffers_(buffers),
        sequence_(tile.sequence),
        head_(head),
        scale_(problem.scale(sequence_.batch)),
        queries_(tile.rows.intersect({0, sequence_.queries.size()})),
        live_(queries_.intersect(sequence_.visibility.live_rows())),
        seen_(keys.seen_by(problem, sequence_, live_)),
        query_(live_.size(), problem.head_size),
        out_(live_.size(), problem.value_head_size),
        key_(lesser(seen_.size(), kStreamTile), problem.head_size),
        value_(lesser(seen_.size(), kStreamTile), problem.value_head_size),
        scores_(lesser(seen_.size(), kStreamTile), kStripSize) {
    for (float& maximum : maximum_) maximum = kInitialMaximum;
  }

  void run() {
    const SequenceHeads<Element> heads{problem_, sequence_, head_};
    query_.read(heads.like_query(buffers_.query), live_);

    const Tiling tiling{seen_.size(), kStreamTile};
    for (int tile = tiling.count() - 1; tile >= 0; --tile) {
      const Interval keys = tiling.span(tile).relative_to(-seen_.begin).intersect(seen_);
      bool is_loaded = false;
      for_each_strip(live_, [&](int index, Interval strip) {
        const ScoreBlock block(problem_, sequence_, head_, Side::kQueries, strip,
                               keys.intersect(sequence_.visibility.seen_by_any(strip)));
        if (block.is_empty()) return;
        if (!is_loaded) {
          heads.like_key(buffers_.key).read(keys, key_);
          heads.like_value(buffers_.value).read(keys, value_);
          is_loaded = true;
        }
        attend(index, block, block.streamed().begin - keys.begin);
      });
    }
    store_result(heads.like_out(buffers_.out));
  }

 private:
  void attend(int index, const ScoreBlock& block, int skipped_keys) {
    const int keys = block.streamed().size(), queries = block.strip().size();
    multiply<Into::kOverwrite>(scores_, key_.from(skipped_keys), query_[index],
                               {keys, queries, problem_.head_size});
    make_logits(block, scores_, keys, queries, scale_);
    block.hide(scores_, -kInfinity);
    for (int lane = 0; lane < queries; lane += kLanes) absorb(index, lane, keys);
    if (problem_.dropout) block.drop(scores_);
    multiply<Into::kAccumulate>(out_[index], value_.from(skipped_keys).transposed(), scores_,
                                {problem_.value_head_size, queries, keys});
  }

  void absorb(int strip, int lane, int keys) {
    const int query = strip * kStripSize + lane;
    const Floats correction =
        absorb_logits(scores_.from(0, lane), keys, maximum_ + query, sum_ + query);
    for_each_vector(out_[strip].from(0, lane), problem_.value_head_size, kLanes,
                    [&](Floats x) { return x * correction; });
  }

  void store_result(const Head<Element>& out) const {
    for (int query = queries_.begin; query < queries_.end; ++query) {
      const int index = query - queries_.begin;
      LogSum log_sum{maximum_[index], __builtin_logf(sum_[index])};
      const float share =
          problem_.sinks ? log_sum.join(problem_.sink(sequence_.batch, head_)) : 1.0f;
      if (sum_[index] == 0.0f) {
        out.write_zeros(query);
      } else {
        out.write(query, out_.position(index), share * problem_.dropout.gain / sum_[index]);
      }
      const int64_t row = problem_.row_offset(sequence_, head_) + query;
      buffers_.lse[row] = log_sum.total();
      if (buffers_.lse_remainder) buffers_.lse_remainder[row] = log_sum.remainder();
      if (buffers_.max_logits)
        buffers_.max_logits[row] = sum_[index] == 0.0f ? -kInfinity : maximum_[index];
    }
  }

  const Problem& problem_;
  const ForwardBuffers& buffers_;
  const Sequence sequence_;
  const int head_;
  const float scale_;
  const Interval queries_;
  const Interval live_;  // all of them or none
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
