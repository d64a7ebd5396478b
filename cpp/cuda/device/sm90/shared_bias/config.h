// The Hopper backward kernel for a bias that many entries of the batch share, as a pair bias or
// T5's.
#pragma once

#include "cuda/device/sm90/backward/params.h"

namespace jax_attn::sm90 {

using SharedBiasRoles = Roles<2>;

template <int kHeadSize>
struct SharedBiasTiles : Heads<kHeadSize> {
  static constexpr int kEntries = SharedBiasRoles::kConsumers;  // of the batch, in one block
  static constexpr int kHeld = 128, kStreamed = 64, kStages = 2, kBiasStages = 3;
  static constexpr Side kSide = Side::kKeys;

  // The passes take two tiles at a time, as these are small.
  using Scratch = BackwardScratch<2 * kStreamed, kHeadSize, /*kWithWords=*/true>;

  // The entries of a block have the same entry of the bias.
  JAX_ATTN_INLINE static int groups_per_bias_entry(const Broadcast& bias) {
    return ceil_div(bias.sharers, kEntries);
  }
};

// In bfloat16 only. Float16's dS has a gain for each entry, and cannot be added up as it is.
using SharedBiasVariants =
    TypeList<Variant<SharedBiasTiles<32>, Biased>, Variant<SharedBiasTiles<64>, Biased>>;

template <class Tiles>
struct SharedBiasParams {
  SideMaps keys;
  SideMaps queries;
  TensorMap bias;
  Problem problem;
  BackwardBuffers buffers;
  gpu::WorkList work;  // whose batch is one of groups of entries
  typename Tiles::Scratch scratch;
};

template <class Tiles>
struct SharedBiasStorage;

template <class Tiles>
struct SharedBiasBackward
    : PersistentKernel<SharedBiasParams<Tiles>, SharedBiasStorage<Tiles>, SharedBiasRoles> {};

}  // namespace jax_attn::sm90
