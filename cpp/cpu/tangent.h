// The CPU kernel for core/tangent.h. As in the forward kernel, a query is a vector lane.
#pragma once

#include "core/buffers.h"
#include "core/slots.h"
#include "core/tangent.h"
#include "cpu/score_block.h"
#include "cpu/segment_index.h"
#include "cpu/strips.h"

namespace jax_attn::cpu {
namespace {

template <class Element>
class TangentTile {
 public:
  TangentTile(const Problem& problem, const TangentBuffers& buffers, const SegmentIndex& keys,
              const HeldTile& tile, int head)
      : problem_(problem),
        buffers_(buffers),
        sequence_(tile.sequence),
        heads_{problem, sequence_, head},
        scale_(problem.scale(sequence_.batch)),
        queries_(tile.rows.intersect({0, sequence_.queries.size()})),
        live_(queries_.intersect(sequence_.visibility.live_rows())),
        seen_(keys.seen_by(problem, sequence_, live_)),
        first_row_(problem.row_offset(sequence_, head) + queries_.begin) {
    for (int i = 0; i < kHeldTile; ++i)
      normalisers_[i] =
          TangentRow::normaliser(i < live_.size() ? buffers.lse[first_row_ + i] : -kInfinity);
  }

  void run() {
    query_.read(heads_.like_query(buffers_.query), live_);
    d_query_.read(heads_.like_query(buffers_.d_query), live_);
    const Tiling tiling{seen_.size(), kStreamTile};
    for (int tile = tiling.count() - 1; tile >= 0; --tile) {
      const Interval keys = tiling.span(tile).relative_to(-seen_.begin).intersect(seen_);
      bool is_loaded = false;
      for_each_strip(live_, [&](int index, Interval strip) {
        const ScoreBlock block(problem_, sequence_, heads_.head, Side::kQueries, strip,
                               keys.intersect(sequence_.visibility.seen_by_any(strip)));
        if (block.is_empty()) return;
        if (!is_loaded) load_streamed(keys), is_loaded = true;
        accumulate(index, block, block.streamed().begin - keys.begin);
      });
    }
    store_results();
  }

 private:
  int streamed_rows() const { return lesser(seen_.size(), kStreamTile); }

  void load_streamed(Interval keys) {
    heads_.like_key(buffers_.key).read(keys, key_);
    heads_.like_key(buffers_.d_key).read(keys, d_key_);
    heads_.like_value(buffers_.value).read(keys, value_);
    heads_.like_value(buffers_.d_value).read(keys, d_value_);
  }

  void accumulate(int index, const ScoreBlock& block, int skipped_keys) {
    const int keys = block.streamed().size(), queries = block.strip().size();
    const Extent of_scores{keys, queries, problem_.head_size};
    multiply<Into::kOverwrite>(scores_, key_.from(skipped_keys), query_[index], of_scores);
    multiply<Into::kOverwrite>(d_scores_, key_.from(skipped_keys), d_query_[index], of_scores);
    multiply<Into::kAccumulate>(d_scores_, d_key_.from(skipped_keys), query_[index], of_scores);

    for (int lane = 0; lane < queries; lane += kLanes) {
      const Floats normaliser = load(normalisers_ + index * kStripSize + lane);
      for_each_vector(scores_.from(0, lane), keys, kLanes,
                      [&](Floats score) { return exp2(score * (scale_ * kLog2E) - normaliser); });
    }
    block.hide(scores_, 0.0f);
    block.hide(d_scores_, 0.0f);
    for (int lane = 0; lane < queries; lane += kLanes) weigh(index * kStripSize + lane, lane, keys);

    const Extent of_out{problem_.value_head_size, queries, keys};
    multiply<Into::kAccumulate>(out_[index], value_.from(skipped_keys).transposed(), scores_,
                                of_out);
    multiply<Into::kAccumulate>(d_out_[index], value_.from(skipped_keys).transposed(), d_scores_,
                                of_out);
    multiply<Into::kAccumulate>(d_out_[index], d_value_.from(skipped_keys).transposed(), scores_,
                                of_out);
  }

  // Turns one vector of queries' dS into P * (dS - reference).
  void weigh(int query, int lane, int keys) {
    Floats total{}, moment{}, sum{};
    for (int key = 0; key < keys; ++key) {
      total += load(scores_.at(key, lane));
      moment += load(scores_.at(key, lane)) * load(d_scores_.at(key, lane));
    }
    const Floats earlier = load(weights_ + query);
    const Floats reference =
        (earlier < TangentRow::kLeastWeight) & (earlier + total >= TangentRow::kLeastWeight)
            ? moment / total * scale_
            : load(references_ + query);
    for (int key = 0; key < keys; ++key) {
      float* const d_score = d_scores_.at(key, lane);
      const Floats term = load(scores_.at(key, lane)) * (load(d_score) * scale_ - reference);
      store(d_score, term);
      sum += term;
    }
    store(references_ + query, reference);
    store(weights_ + query, earlier + total);
    store(sums_ + query, load(sums_ + query) + sum);
  }

  void store_results() const {
    const Head<Element> target = heads_.like_out(buffers_.d_out);
    const Matrix row(1, problem_.value_head_size);
    for (int i = 0; i < queries_.size(); ++i) {
      const int query = queries_.begin + i;
      if (normalisers_[i] == kInfinity) {
        target.write_zeros(query);
        buffers_.d_lse[first_row_ + i] = 0.0f;
        continue;
      }
      const TangentRow own{references_[i], sums_[i], sums_[i], weights_[i],
                           TangentRow::sink_weight_of(problem_, sequence_.batch, heads_.head,
                                                      buffers_.lse[first_row_ + i])};
      for (int channel = 0; channel < problem_.value_head_size; ++channel) {
        *row.at(0, channel) = *d_out_.position(i).at(0, channel) -
                              own.share_of_output() * *out_.position(i).at(0, channel);
      }
      target.write(query, row, 1.0f);
      buffers_.d_lse[first_row_ + i] = own.d_lse();
    }
  }

  const Problem& problem_;
  const TangentBuffers& buffers_;
  const Sequence sequence_;
  const SequenceHeads<Element> heads_;
  const float scale_;
  const Interval queries_;
  const Interval live_;  // all of them or none
  const Interval seen_;
  const int64_t first_row_;  // in the log-sum-exp

  StripMatrices query_{live_.size(), problem_.head_size},
      d_query_{live_.size(), problem_.head_size};
  StripMatrices out_{live_.size(), problem_.value_head_size};
  StripMatrices d_out_{live_.size(), problem_.value_head_size};
  Matrix key_{streamed_rows(), problem_.head_size}, d_key_{streamed_rows(), problem_.head_size};
  Matrix value_{streamed_rows(), problem_.value_head_size},
      d_value_{streamed_rows(), problem_.value_head_size};
  Matrix scores_{streamed_rows(), kStripSize}, d_scores_{streamed_rows(), kStripSize};
  float normalisers_[kHeldTile];
  float references_[kHeldTile] = {};
  float weights_[kHeldTile] = {};
  float sums_[kHeldTile] = {};
};

}  // namespace
}  // namespace jax_attn::cpu
