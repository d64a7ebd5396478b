// core/tangent.h for a warp's 16 queries.
#pragma once

#include "core/buffers.h"
#include "core/tangent.h"
#include "cuda/device/warp/global_rows.h"
#include "gpu/work_list.h"

namespace jax_attn::warp {

template <class Math, class Scores>
class SoftmaxTangent {
  using Element = typename Math::Element;

 public:
  using Weights = Operand<Element, Scores::kColumns>;

  JAX_ATTN_DEVICE SoftmaxTangent(const Problem& problem, const TangentBuffers& buffers,
                                 const gpu::Task& task, int first_query)
      : problem_(problem), buffers_(buffers), task_(task), first_query_(first_query) {
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row)
      normalisers_[row] = TangentRow::normaliser(lse(row));
  }

  // Turns Q K' into P.
  JAX_ATTN_DEVICE void exponentiate(Scores& scores) const {
    const float factor = task_.scale * kLog2E;
    scores.for_each([&](float& value, int row, int) {
      value = ptx::exp2(ptx::fma(value, factor, -normalisers_[row]));
    });
  }

  // These two give the left sides of the products. What is hidden must be zero in their inputs.
  JAX_ATTN_DEVICE void round(const Scores& weights, Weights& rounded) {
    round_and_sum(weights, rounded, rounded_weights_);
  }

  // From P and dQ K' + Q dK' to P * (dS - reference).
  JAX_ATTN_DEVICE void weigh(const Scores& weights, Scores& d_scores, Weights& terms) {
    if (ptx::any_lane(lacks_reference(0) || lacks_reference(1))) find_references(weights, d_scores);
    const float scale = task_.scale;
    d_scores.for_each([&](float& value, int row, int column) {
      value = weights.at(row, column) * ptx::fma(value, scale, -references_[row]);
      sums_[row] += value;
    });
    round_and_sum(d_scores, terms, rounded_sums_);
  }

  // Takes P V and the sum of the other two products, and writes both results.
  template <class Out>
  JAX_ATTN_DEVICE void finish(const Out& out, Out& d_out) const {
    const Sequence& sequence = task_.sequence;
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      const TangentRow own{
          references_[row], quad_sum(sums_[row]), quad_sum(rounded_sums_[row]),
          quad_sum(rounded_weights_[row]),
          TangentRow::sink_weight_of(problem_, sequence.batch, task_.head, lse(row))};
      const float share = own.share_of_output();
#pragma unroll
      for (int column = 0; column < Out::kThreadColumns; ++column)
        d_out.at(row, column) -= share * out.at(row, column);
      if (lane_in_quad() == 0 && Interval{0, sequence.queries.size()}.contains(query(row)))
        ptx::store_global(buffers_.d_lse + offset(row), own.d_lse());
    }
    store(GlobalRows<Element>::of(buffers_.d_out, problem_.out_layout(), sequence.batch, task_.head,
                                  sequence.queries)
              .from(first_query_),
          d_out);
  }

 private:
  JAX_ATTN_DEVICE int query(int row) const { return first_query_ + fragment_row(row); }
  JAX_ATTN_DEVICE int64_t offset(int row) const {
    return problem_.row_offset(task_.sequence, task_.head) + query(row);
  }

  JAX_ATTN_DEVICE float lse(int row) const {
    const bool is_live = task_.sequence.visibility.live_rows().contains(query(row));
    return is_live ? ptx::load_global(buffers_.lse + offset(row)) : -kInfinity;
  }

  JAX_ATTN_DEVICE static void round_and_sum(const Scores& source, Weights& rounded,
                                            float (&sums)[kThreadRows]) {
    constexpr bool kInTf32 = std::is_same_v<Element, float> && !Math::kSplit;
    rounded.round_from(source);
    rounded.for_each_sum([&](float value, int row) {
      sums[row] += kInTf32 ? ptx::float_from(ptx::round_to_tf32(ptx::bits_of(value))) : value;
    });
  }

  JAX_ATTN_DEVICE bool lacks_reference(int row) const {
    return !has_reference_[row] && normalisers_[row] != kInfinity;
  }

  JAX_ATTN_DEVICE void find_references(const Scores& weights, Scores& d_scores) {
    float totals[kThreadRows] = {}, moments[kThreadRows] = {};
    d_scores.for_each([&](float value, int row, int column) {
      totals[row] += weights.at(row, column);
      moments[row] = ptx::fma(weights.at(row, column), value, moments[row]);
    });
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      const float total = quad_sum(totals[row]), moment = quad_sum(moments[row]);
      if (has_reference_[row] || total < TangentRow::kLeastWeight) continue;
      references_[row] = moment * ptx::reciprocal(total) * task_.scale;
      has_reference_[row] = true;
    }
  }

  const Problem& problem_;
  const TangentBuffers& buffers_;
  const gpu::Task& task_;
  const int first_query_;
  float normalisers_[kThreadRows];
  float references_[kThreadRows] = {};
  float sums_[kThreadRows] = {};  // of this thread's columns, until `finish`
  float rounded_sums_[kThreadRows] = {};
  float rounded_weights_[kThreadRows] = {};
  bool has_reference_[kThreadRows] = {};
};

}  // namespace jax_attn::warp
