// A warp's two products with a quantised slab of 32 keys.
//
// ldmatrix hands out bytes as if they were halves of 16-bit elements, so the channels arrive in
// another order than mma.sync expects. The queries are loaded in that same order, and the output
// keeps it, as an accumulator with longer runs.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/device/mma/products.h"
#include "cuda/device/serving/staged_slab.h"

namespace jax_attn::decoding {

// Adds a 16 x 8 product to two of a thread's columns.
template <class Element, class Sums>
JAX_ATTN_DEVICE void add_product(Sums& sums, int left, int right, const uint32_t (&a)[4],
                                 uint32_t b0, uint32_t b1) {
  mma::Factor<mma::Arithmetic<Element>> factor;
  factor.set(a);
  mma::multiply_add(sums, left, right, factor, {b0, 0}, {b1, 0});
}

inline constexpr int kSlabOctets = serving::kSlabKeys / 8;  // each is one matrix of an ldmatrix

// FP8 and int8. A lane gets four neighbouring channels of a key, or two of each of two values.
template <class Element, int kHeadSize, CacheFormat kFormat>
struct SlabProducts {
  using Slab = serving::StagedSlab<Element, kHeadSize>;
  using Queries = warp::Operand<Element, kHeadSize>;
  using Scores = warp::Accumulator<serving::kSlabKeys>;
  using Weights = warp::Operand<Element, serving::kSlabKeys>;
  using Out = warp::Accumulator<kHeadSize, 4>;

  static constexpr bool kIsInt8 = kFormat == CacheFormat::kInt8;
  using ScaledRow =
      std::conditional_t<kIsInt8, serving::Int8Row<Element>, serving::Float8Row<true>>;

  static constexpr float kOutputFactor = 1.0f;

  // From the `run`-th of a thread's runs of channels in one row. In int8 the even ones pair up.
  JAX_ATTN_DEVICE static void set_queries(Queries& queries, int row, int run,
                                          warp::Run<Element, Out::kRun> channels) {
    const uint32_t low = channels.words[0][0], high = channels.words[0][1];
    queries.registers[run][row] = kIsInt8 ? ptx::permute_bytes(low, high, 0x5410) : low;
    queries.registers[run][2 + row] = kIsInt8 ? ptx::permute_bytes(low, high, 0x7632) : high;
  }

  JAX_ATTN_DEVICE static void add_scores(Scores& scores, const Queries& queries, const Slab& keys,
                                         uint32_t lane) {
    const auto cursor = keys.template first_chunk<kFormat>(lane);
#pragma unroll
    for (int chunk = 0; chunk < Queries::kSteps; ++chunk) {
      uint32_t words[kSlabOctets];
      ptx::load_matrices(words, cursor.at(0, chunk));
#pragma unroll
      for (int i = 0; i < kSlabOctets; ++i) {
        add_product<Element>(scores, 2 * i, 2 * i + 1, queries.registers[chunk],
                             key_pair(words[i], 0), key_pair(words[i], 1));
      }
    }
    float scales[Scores::kThreadColumns];
    load_scales(scales, keys, lane);
    scores.for_each([&](float& score, int, int column) { score *= scales[column]; });
  }

  JAX_ATTN_DEVICE static void add_values(Out& out, const Weights& weights, const Slab& values,
                                         uint32_t lane) {
    const auto cursor = values.template first_chunk<kFormat>(lane);
    float scales[Scores::kThreadColumns];
    load_scales(scales, values, lane);
#pragma unroll
    for (int chunk = 0; chunk < Queries::kSteps; ++chunk) {
      uint32_t words[kSlabOctets];
      ptx::load_matrices_transposed(words, cursor.at(0, chunk));
#pragma unroll
      for (int i = 0; i < 2 * Weights::kSteps; ++i) {
        const int step = i / 2, channel = i % 2;
        const auto pair = [&](int octet) {
          return ptx::pack<Element>(ScaledRow{scales[2 * octet]}(words[octet], channel),
                                    ScaledRow{scales[2 * octet + 1]}(words[octet], 2 + channel));
        };
        add_product<Element>(out, 4 * chunk + channel, 4 * chunk + 2 + channel,
                             weights.registers[step], pair(2 * step), pair(2 * step + 1));
      }
    }
  }

 private:
  // One of two pairs of a word's four channels, as `set_queries` has them.
  JAX_ATTN_DEVICE static uint32_t key_pair(uint32_t word, int which) {
    if constexpr (kIsInt8) return serving::int8_pair<Element>(word, which);
    const serving::Float8Row<false> value_of;
    return ptx::pack<Element>(value_of(word, 2 * which), value_of(word, 2 * which + 1));
  }

  // Of the keys that are this thread's columns of the scores, which are also its terms of the
  // output.
  JAX_ATTN_DEVICE static void load_scales(float (&scales)[Scores::kThreadColumns], const Slab& slab,
                                          uint32_t lane) {
    const float2* const own =
        reinterpret_cast<const float2*>(slab.row_scales()) + lane % warp::kQuadLanes;
#pragma unroll
    for (int octet = 0; octet < kSlabOctets; ++octet) {
      const float2 pair = ptx::load_shared(own + octet * warp::kQuadLanes);
      scales[2 * octet] = pair.x, scales[2 * octet + 1] = pair.y;
    }
  }
};

// NVFP4. A lane gets eight channels of a key, or four of each of two values. The same four bits of
// a word's two halves make a pair.
template <class Element, int kHeadSize>
struct SlabProducts<Element, kHeadSize, CacheFormat::kNvFloat4> {
  using Slab = serving::StagedSlab<Element, kHeadSize>;
  using Queries = warp::Operand<Element, kHeadSize>;
  using Scores = warp::Accumulator<serving::kSlabKeys>;
  using Weights = warp::Operand<Element, serving::kSlabKeys>;
  using Out = warp::Accumulator<kHeadSize, 8>;
  using Pairs = serving::Float4Pairs<Element>;

  static constexpr float kOutputFactor = Pairs::kLeftOver;

  JAX_ATTN_DEVICE static void set_queries(Queries& queries, int row, int run,
                                          warp::Run<Element, Out::kRun> channels) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      queries.registers[2 * run + i / 2][i % 2 * 2 + row] = ptx::permute_bytes(
          channels.words[0][i / 2], channels.words[0][2 + i / 2], i % 2 ? 0x7632 : 0x5410);
    }
  }

  JAX_ATTN_DEVICE static void add_scores(Scores& scores, const Queries& queries, const Slab& keys,
                                         uint32_t lane) {
    const auto cursor = keys.template first_chunk<CacheFormat::kNvFloat4>(lane);
    const uint32_t key = lane / warp::kQuadLanes, block = lane / 2 % 2;
#pragma unroll
    for (int panel = 0; panel < Slab::kPanels; ++panel) {
      uint32_t scales[kSlabOctets];  // of this lane's block in both chunks
#pragma unroll
      for (int i = 0; i < kSlabOctets; ++i)
        scales[i] = widened_scales(ptx::load_shared(keys.block_scales(panel) + 8 * i + key), 0,
                                   0x20 + 0x11 * block);
#pragma unroll
      for (int chunk = 2 * panel; chunk < 2 * panel + 2; ++chunk) {
        uint32_t words[kSlabOctets];
        ptx::load_matrices(words, cursor.at(0, chunk));
#pragma unroll
        for (int i = 0; i < 2 * kSlabOctets; ++i) {
          const int step = i / kSlabOctets, octet = i % kSlabOctets;
          const uint32_t twice = ptx::permute_bytes(scales[octet], 0, chunk % 2 ? 0x3232 : 0x1010);
          add_product<Element>(
              scores, 2 * octet, 2 * octet + 1, queries.registers[2 * chunk + step],
              pair(words[octet], 2 * step, twice), pair(words[octet], 2 * step + 1, twice));
        }
      }
    }
    scores.scale(Pairs::kLeftOver);
  }

  JAX_ATTN_DEVICE static void add_values(Out& out, const Weights& weights, const Slab& values,
                                         uint32_t lane) {
    const auto cursor = values.template first_chunk<CacheFormat::kNvFloat4>(lane);
    const uint32_t block = lane / (warp::kThreads / 2);
#pragma unroll
    for (int chunk = 0; chunk < 2 * Slab::kPanels; ++chunk) {
      const uint2* const stored =
          reinterpret_cast<const uint2*>(values.block_scales(chunk / 2)) + lane % warp::kQuadLanes;
      uint32_t words[kSlabOctets], scales[kSlabOctets];  // of this lane's block in both values
      ptx::load_matrices_transposed(words, cursor.at(0, chunk));
#pragma unroll
      for (int i = 0; i < kSlabOctets; ++i) {
        const uint2 both = ptx::load_shared(stored + i * warp::kQuadLanes);
        scales[i] = widened_scales(both.x, both.y, 0x40 + 0x11 * (chunk % 2 * 2 + block));
      }
#pragma unroll
      for (int i = 0; i < 4 * Weights::kSteps; ++i) {
        const int step = i / 4, channel = i % 4;
        add_product<Element>(out, 8 * chunk + channel, 8 * chunk + 4 + channel,
                             weights.registers[step],
                             pair(words[2 * step], channel, scales[2 * step]),
                             pair(words[2 * step + 1], channel, scales[2 * step + 1]));
      }
    }
  }

 private:
  // The two of eight E4M3 that `selector` picks.
  JAX_ATTN_DEVICE static uint32_t widened_scales(uint32_t low, uint32_t high, uint32_t selector) {
    const uint32_t picked = ptx::permute_bytes(low, high, selector);
    const serving::Float8Row<false> value_of;
    return Pairs::raised_scales(value_of(picked, 0), value_of(picked, 1));
  }

  JAX_ATTN_DEVICE static uint32_t pair(uint32_t word, int index, uint32_t scales) {
    return ptx::multiply_pairs<Element>(Pairs::tiny(word, index), scales);
  }
};

}  // namespace jax_attn::decoding
