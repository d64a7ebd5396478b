// The CPU backward pass over selected keys (core/selection.h): one list, for one key head. Scores
// have keys for rows, and the group's query heads for lanes.
#pragma once

#include "core/key_sample.h"
#include "core/selection.h"
#include "cpu/kernels.h"
#include "cpu/matrix.h"

namespace jax_attn::cpu {
namespace {

template <class Element>
class SelectedBackward {
 public:
  SelectedBackward(const SelectedCall& call, int list, int key_head)
      : call_(call),
        problem_(call.problem),
        buffers_(call.buffers),
        keys_{problem_, list, key_head},
        heads_(problem_.group_size()),
        query_(heads_, problem_.head_size),
        d_out_(heads_, problem_.value_head_size),
        out_(1, problem_.value_head_size),
        statistics_(kStatistics, heads_),
        key_(kStreamTile, problem_.head_size),
        value_(kStreamTile, problem_.value_head_size),
        weights_(kStreamTile, heads_),
        d_scores_(kStreamTile, heads_),
        terms_(kStreamTile, problem_.widest_head()),
        centre_(1, problem_.head_size),
        d_query_(heads_, problem_.head_size) {}

  void run() {
    for (int member = 0; member < heads_; ++member) read_head(member);
    for (int first = 0; first < keys_.count(); first += kStreamTile) {
      const Interval tile = Interval::of_size(first, kStreamTile).intersect({0, keys_.count()});
      read_keys(tile);
      if (first == 0) find_centre(lesser(tile.size(), int{KeySample::kMaxKeys}));
      differentiate_softmax(tile.size());
      multiply<Into::kAccumulate>(d_query_, d_scores_.transposed(), key_,
                                  {heads_, problem_.head_size, tile.size()});
      scatter(tile);
    }
    for (int member = 0; member < heads_; ++member) store_query_gradient(member);
  }

 private:
  enum Statistic { kNormaliser, kDelta, kRowSum, kStatistics };

  // A head's rows, and the same transposed if there are enough of them to fill the lanes.
  struct HeadRows {
    HeadRows(int heads, int channels)
        : channels(channels),
          fills_lanes(2 * heads >= kLanes),
          rows(heads, channels),
          columns(fills_lanes ? channels : 0, heads) {}

    void read(const Head<Element>& source, int member) {
      source.read({0, 1}, rows.from(member));
      if (fills_lanes) source.read({0, 1}, columns.transposed().from(member));
    }

    void multiply_with(View keys, View result, int key_count, int heads) const {
      const Extent extent{key_count, heads, channels};
      fills_lanes ? multiply<Into::kOverwrite>(result, keys, columns, extent)
                  : multiply_rows(result, keys, rows, extent);
    }

    int channels;
    bool fills_lanes;
    Matrix rows;
    Matrix columns;
  };

  // One row of an array whose rows have `stride` elements.
  static Head<Element> row_of(const void* array, int row, int stride, int channels) {
    return {
        static_cast<const Element*>(array) + int64_t{row} * stride, {1, 1, 1, channels}, 0, 0, 0};
  }

  float gain() const { return buffers_.gain(keys_.list); }

  void read_head(int member) {
    const int row = keys_.query_row(member), size = problem_.value_head_size;
    query_.read(row_of(buffers_.query, row, problem_.head_size, problem_.head_size), member);
    d_out_.read(row_of(buffers_.d_out, row, size, size), member);
    row_of(buffers_.out, row, size, size).read({0, 1}, out_);
    float dot = 0.0f;
    multiply_rows(View{&dot, 1}, out_, d_out_.rows.from(member), {1, 1, size});
    const RowStatistics own = RowStatistics::before_dot(buffers_, row).with_dot(dot, gain());
    *statistics_.at(kNormaliser, member) = own.normaliser;
    *statistics_.at(kDelta, member) = own.delta;
    if (buffers_.delta) buffers_.delta[row] = own.delta;
  }

  void read_keys(Interval tile) {
    for (int i = 0; i < tile.size(); ++i) {
      const int row = keys_.key_row(tile.begin + i);
      row_of(buffers_.key, row, problem_.head_size, problem_.head_size).read({0, 1}, key_.from(i));
      row_of(buffers_.value, row, problem_.stored_value_size(), problem_.value_head_size)
          .read({0, 1}, value_.from(i));
    }
  }

  // See core/centring.h. It is the mean of the list's first keys.
  void find_centre(int count) {
    for (int i = 0; i < problem_.head_size; ++i) {
      float sum = 0.0f;
      for (int key = 0; key < count; ++key) sum += *key_.at(key, i);
      *centre_.at(0, i) = centre_from(sum, first_bits(count));
    }
  }

  void differentiate_softmax(int keys) {
    query_.multiply_with(key_, weights_, keys, heads_);
    d_out_.multiply_with(value_, d_scores_, keys, heads_);
    const float factor = problem_.scale(keys_.list) * kLog2E;
    for (int lane = 0; lane < heads_; lane += kLanes) {
      const Floats normaliser = load(statistics_.at(kNormaliser, lane)),
                   delta = load(statistics_.at(kDelta, lane));
      Floats sums = load(statistics_.at(kRowSum, lane));
      for (int key = 0; key < keys; ++key) {
        const Floats weight = exp2(load(weights_.at(key, lane)) * factor - normaliser);
        const Floats d_score = weight * (load(d_scores_.at(key, lane)) * gain() - delta);
        store(weights_.at(key, lane), weight);
        store(d_scores_.at(key, lane), d_score);
        sums += d_score;
      }
      store(statistics_.at(kRowSum, lane), sums);
    }
  }

  void scatter(Interval tile) {
    const auto add = [&](void* array, int stride, View left, const HeadRows& right, float factor) {
      multiply<Into::kOverwrite>(terms_, left, right.rows, {tile.size(), right.channels, heads_});
      for (int key = 0; key < tile.size(); ++key) {
        const int row = keys_.key_row(tile.begin + key);
        float* const target = static_cast<float*>(array) + int64_t{row} * stride;
        const float* const terms = terms_.at(key, 0);
        while (__atomic_test_and_set(call_.row_locks + row, __ATOMIC_ACQUIRE)) continue;
        for (int i = 0; i < right.channels; ++i) target[i] += terms[i] * factor;
        __atomic_clear(call_.row_locks + row, __ATOMIC_RELEASE);
      }
    };
    add(buffers_.d_key, problem_.head_size, d_scores_, query_, problem_.scale(keys_.list) / gain());
    add(problem_.is_latent() ? buffers_.d_key : buffers_.d_value, problem_.stored_value_size(),
        weights_, d_out_, 1.0f);
  }

  void store_query_gradient(int member) {
    const Sequence sequence = keys_.sequence();
    const float excess =
        CentredRow(problem_, buffers_, sequence, keys_.head(member), 0)
            .excess_of_sum(*statistics_.at(kRowSum, member),
                           {*statistics_.at(kNormaliser, member), *statistics_.at(kDelta, member)});
    for (int i = 0; i < problem_.head_size && keys_.count() > 0; ++i)
      *d_query_.at(member, i) -= excess * *centre_.at(0, i);
    row_of(buffers_.d_query, keys_.query_row(member), problem_.head_size, problem_.head_size)
        .write(0, d_query_.from(member), buffers_.query_gradient_factor(problem_, keys_.list));
  }

  const SelectedCall& call_;
  const Problem& problem_;
  const BackwardBuffers& buffers_;
  const SelectedKeys keys_;
  const int heads_;
  HeadRows query_;
  HeadRows d_out_;
  Matrix out_;
  Matrix statistics_;
  Matrix key_;
  Matrix value_;
  Matrix weights_;
  Matrix d_scores_;
  Matrix terms_;  // that a tile adds to dK or dV
  Matrix centre_;
  Matrix d_query_;
};

}  // namespace
}  // namespace jax_attn::cpu
