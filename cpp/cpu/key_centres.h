// The CPU's share of core/centring.h: finding the centres, and subtracting them.
#pragma once

#include "core/key_sample.h"
#include "cpu/interpreter.h"
#include "cpu/kernels.h"
#include "cpu/matrix.h"

namespace jax_attn::cpu {
namespace {

// Narrows the viewers of each key of a sample to those for which the function's result `sees`.
template <class Result, class Sees>
void narrow_by(const Function& function, const CentreTile& tile, KeySample sample,
               QueryBits* viewers, Sees sees) {
  if (!function) return;
  Interpreter values =
      strip_interpreter(function, tile.sequence(), tile.head(), Side::kQueries, tile.queries());
  for (int i = 0; i < sample.size; ++i) {
    values.run(sample[i]);
    for (int query = 0; query < tile.queries().size(); ++query)
      viewers[i] &= ~(QueryBits{!sees(values.result<Result>(query))} << query);
  }
}

template <class Element>
void find_centres(const Problem& problem, const BackwardBuffers& buffers, int index) {
  CentreTile tile(problem, buffers.centring, index);
  const Interval queries = tile.queries();
  if (queries.empty()) return;
  const Matrix sums(1, problem.head_size);

  int32_t* const indices = tile.indices();
  for (int query = queries.begin; query < queries.end; ++query) indices[query] = Centring::kNone;
  const auto average = [&](KeySample sample, Interval group, SampleBits keys) {
    for (int i = 0; i < problem.head_size; ++i) sums.data[i] = 0.0f;
    for (SampleBits left = keys; left != 0; left &= left - 1) {
      const Element* const key = tile.key<Element>(buffers.key, sample[lowest_bit(left)]);
      for (int i = 0; i < problem.head_size; ++i) sums.data[i] += widen(key[i]);
    }
    Element* const centre = tile.centre_of<Element>(group);
    for (int i = 0; i < problem.head_size; ++i) narrow(centre_from(sums.data[i], keys), centre[i]);
    for (int query = group.begin; query < group.end; ++query) indices[query] = tile.index_of(group);
  };

  if (!CentreTile::is_patterned(problem)) {
    const KeySample sample = tile.sample(CentreTile::kNearby);
    if (sample.size > 0) average(sample, queries, sample.all());
    return;
  }
  QueryBits wanted = first_bits(queries.size());
  for (int attempt = 0; attempt < tile.attempts() && wanted; ++attempt) {
    const KeySample sample = tile.begin(attempt);
    QueryBits viewers[KeySample::kMaxKeys];
    for (int i = 0; i < sample.size; ++i) viewers[i] = tile.viewers_of(sample[i], wanted);
    narrow_by<bool>(problem.mask_function, tile, sample, viewers,
                    [](bool is_seen) { return is_seen; });
    narrow_by<float>(problem.score_function, tile, sample, viewers,
                     [](float logit) { return logit > kMaskingLogit; });
    wanted &= ~tile.for_each_group(viewers, sample.size, [&](Interval group, SampleBits keys) {
      average(sample, group, keys);
    });
  }
}

// From one row of a task's dQ.
template <class Element>
void subtract_centre(const Problem& problem, const CentredRow& row, View d_query) {
  const float* const sums = d_query.at(0, row_sums_column(problem));
  const RowSums own{sums[kDScores], {sums[kLost], sums[kSlope]}};
  const float excess = row.excess_after(own);
  if (problem.score_function) row.keep(own);
  const Element* const centre = row.centre<Element>();
  for (int i = 0; centre && i < problem.head_size; ++i)
    d_query.data[i] -= excess * widen(centre[i]);
}

}  // namespace
}  // namespace jax_attn::cpu
