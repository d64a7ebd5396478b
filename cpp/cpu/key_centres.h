// The CPU's share of core/centring.h: finding the centres, and subtracting them.
#pragma once

#include "core/key_sample.h"
#include "cpu/kernels.h"
#include "cpu/matrix.h"

namespace jax_attn::cpu {
namespace {

template <class Element>
void find_centres(const Problem& problem, const BackwardBuffers& buffers, int index) {
  const CentreTile tile(problem, buffers.centring, index);
  const Interval queries = tile.queries();
  const Matrix sums(1, problem.head_size);
  const auto bias_at = [&](int64_t offset) {
    return with_element(problem.bias.type, [&]<class Stored>(Stored) {
      return widen(static_cast<const Stored*>(problem.bias.data)[offset]);
    });
  };

  int32_t* const indices = tile.indices();
  for (int query = queries.begin; query < queries.end; ++query) indices[query] = Centring::kNone;
  for (const auto reach : {CentreTile::kNearby, CentreTile::kWholeBand}) {
    const KeySample sample = tile.sample(reach);
    SampleBits seen[CentreTile::kPlainQueries];
    for (int query = queries.begin; query < queries.end; ++query) {
      seen[query - queries.begin] =
          indices[query] == Centring::kNone ? tile.seen_by(query, sample, bias_at) : 0;
    }
    tile.for_each_group(seen, [&](Interval group, SampleBits keys) {
      for (int i = 0; i < problem.head_size; ++i) sums.data[i] = 0.0f;
      for (SampleBits left = keys; left != 0; left &= left - 1) {
        const Element* const key = tile.key<Element>(buffers.key, sample[__builtin_ctzll(left)]);
        for (int i = 0; i < problem.head_size; ++i) sums.data[i] += widen(key[i]);
      }
      Element* const centre = tile.centre_of<Element>(group);
      for (int i = 0; i < problem.head_size; ++i)
        narrow(centre_from(sums.data[i], keys), centre[i]);
      for (int query = group.begin; query < group.end; ++query)
        indices[query] = tile.index_of(group);
    });
  }
}

// From one row of a task's dQ.
template <class Element>
void subtract_centre(const Problem& problem, const CentredRow& row, View d_query) {
  const float* const sums = d_query.at(0, row_sums_column(problem));
  const float excess = row.excess_after({sums[kDScores], {sums[kLost], sums[kSlope]}});
  const Element* const centre = row.centre<Element>();
  for (int i = 0; centre && i < problem.head_size; ++i)
    d_query.data[i] -= excess * widen(centre[i]);
}

}  // namespace
}  // namespace jax_attn::cpu
