// The kernel that finds the centres of core/centring.h. A block takes one CentreTile.
//
// `Lanes` is a back end's thread identities, and `Floats<Element>` its conversions.
#pragma once

#include <cstdint>

#include "core/key_sample.h"

namespace jax_attn::gpu {

inline constexpr int kCentreThreads = CentreTile::kPatternedQueries;

struct CentreParams {
  Problem problem;
  const void* key;
  Centring centring;
};

struct CentreStorage {
  QueryBits viewers[KeySample::kMaxKeys];
};

// A thread takes a word of channels at a time. In place of a key that does not count it loads the
// first that does, so that no load waits behind a branch. The keys that count are multiples of
// `kStep` apart.
template <class Lanes, class Element, class Floats, int kStep = 1>
JAX_ATTN_DEVICE void average_keys(const CentreParams& params, const CentreTile& tile,
                                  KeySample sample, Interval group, SampleBits keys) {
  constexpr int kPerWord = sizeof(uint32_t) / sizeof(Element), kInFlight = 16;
  const int64_t stride = params.problem.key_layout().row_stride() / kPerWord * sample.stride;
  const int lowest = lowest_bit(keys);
  for (int word = Lanes::thread(); word < params.problem.head_size / kPerWord;
       word += kCentreThreads) {
    const auto* const own =
        reinterpret_cast<const uint32_t*>(tile.key<Element>(params.key, sample.first)) + word;
    float sums[kPerWord] = {};
    JAX_ATTN_NO_UNROLL
    for (int first = lowest; first < sample.size && keys >> first != 0;
         first += kInFlight * kStep) {
      const SampleBits counted = keys >> first;
      const auto counts = [&](int i) { return (counted >> i * kStep & 1) != 0; };
      uint32_t words[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        words[i] = own[(counts(i) ? first + i * kStep : lowest) * stride];
#pragma unroll
      for (int i = 0; i < kInFlight * kPerWord; ++i) {
        const uint32_t bits = counts(i / kPerWord) ? words[i / kPerWord] : 0;
        sums[i % kPerWord] += Floats::template widen<Element>(bits, i % kPerWord);
      }
    }
#pragma unroll
    for (float& sum : sums) sum = centre_from(sum, keys);
    reinterpret_cast<uint32_t*>(tile.centre_of<Element>(group))[word] =
        Floats::template pack<Element>(sums);
  }
}

// With a pattern the samples have every key, and reading them all would take as long as the
// prologue. Of a group that sees most of its sample, one key in four is enough.
template <class Lanes, class Element, class Floats>
JAX_ATTN_DEVICE void average_some_keys(const CentreParams& params, const CentreTile& tile,
                                       KeySample sample, Interval group, SampleBits keys) {
  const SampleBits every_fourth = keys & 0x8888888888888888;
  count_ones(every_fourth) > KeySample::kMaxKeys / 8
      ? average_keys<Lanes, Element, Floats, 4>(params, tile, sample, group, every_fourth)
      : average_keys<Lanes, Element, Floats>(params, tile, sample, group, keys);
}

template <class Lanes>
JAX_ATTN_DEVICE bool all_see_whole_sample(const CentreStorage& shared, KeySample sample,
                                          Interval queries) {
  bool is_hidden = sample.size == 0;
  for (int key = Lanes::lane(); key < sample.size; key += Lanes::kCount)
    is_hidden |= shared.viewers[key] != first_bits(queries.size());
  return !Lanes::any(is_hidden);
}

// Narrows a key's viewers by the user's functions, in a kernel that has none.
struct NoFunctions {
  JAX_ATTN_DEVICE static QueryBits narrow(const Problem&, const CentreTile&, int,
                                          QueryBits viewers) {
    return viewers;
  }
};

template <class Lanes, class Element, class Floats, class Functions = NoFunctions>
JAX_ATTN_DEVICE void find_centres(const CentreParams& params, CentreStorage& shared) {
  CentreTile tile(params.problem, params.centring, Lanes::block());
  const Interval queries = tile.queries();
  if (queries.empty()) return;
  const int own_query = queries.begin + Lanes::thread();
  int own_index = Centring::kNone;

  if (!CentreTile::is_patterned(params.problem)) {
    const KeySample sample = tile.sample(CentreTile::kNearby);
    if (sample.size > 0) {
      average_keys<Lanes, Element, Floats>(params, tile, sample, queries, sample.all());
      own_index = tile.index_of(queries);
    }
  } else {
    QueryBits wanted = first_bits(queries.size());
    JAX_ATTN_NO_UNROLL
    for (int attempt = 0; attempt < tile.attempts() && wanted; ++attempt) {
      const KeySample sample = tile.begin(attempt);
      if (const int own = Lanes::thread(); own < sample.size)
        shared.viewers[own] = Functions::narrow(params.problem, tile, sample[own],
                                                tile.viewers_of(sample[own], wanted));
      Lanes::sync_block();
      // Usually one key can stand for all, which spares the search for groups.
      const bool are_alike = all_see_whole_sample<Lanes>(shared, sample, queries);
      const auto average = [&](Interval group, SampleBits keys) {
        average_some_keys<Lanes, Element, Floats>(params, tile, sample, group,
                                                  are_alike ? sample.all() : keys);
        if (group.contains(own_query)) own_index = tile.index_of(group);
      };
      wanted &= ~tile.for_each_group(shared.viewers, are_alike ? 1 : sample.size, average);
      Lanes::sync_block();
    }
  }
  for (int query = own_query; query < queries.end; query += kCentreThreads)
    tile.indices()[query] = own_index;
}

}  // namespace jax_attn::gpu
