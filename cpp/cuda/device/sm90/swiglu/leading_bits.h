// Keeps a long sum in FP8 exact enough, where there are no registers for a second accumulator.
#pragma once

#include <cstdint>

#include "cuda/device/sm90/register_tile.h"

namespace jax_attn::sm90 {

// Hopper's FP8 tensor cores cut every term to 13 bits below the running sum. So now and then the
// leading bits of each sum move here, two to a register. The accumulator keeps what they lack,
// which is small and loses nothing.
template <int kColumns>
class LeadingBits {
 public:
  JAX_ATTN_DEVICE void take_from(Accumulator<kColumns>& sums) {
    give_back_to(sums);
    for_each_pair(sums, [](uint32_t& bits, float& low, float& high) {
      bits = ptx::pack<BFloat16>(low, high);
      low -= ptx::widen<BFloat16>(bits, 0);
      high -= as_high(bits);
    });
  }

  JAX_ATTN_DEVICE void give_back_to(Accumulator<kColumns>& sums) {
    for_each_pair(sums, [](uint32_t& bits, float& low, float& high) {
      low += ptx::widen<BFloat16>(bits, 0);
      high += as_high(bits);
    });
  }

 private:
  static constexpr int kPairs = Accumulator<kColumns>::kSize / 2;

  // The low half passes for more fraction bits. They come back as they went, so need no mask.
  JAX_ATTN_DEVICE static float as_high(uint32_t bits) { return ptx::float_from(bits); }

  template <class Visit>
  JAX_ATTN_DEVICE void for_each_pair(Accumulator<kColumns>& sums, Visit visit) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) visit(bits_[i], sums.values[2 * i], sums.values[2 * i + 1]);
  }

  uint32_t bits_[kPairs] = {};
};

}  // namespace jax_attn::sm90
