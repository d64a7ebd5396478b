// Prints the polynomial's worst relative error from -126 to 127, and then its special values.
#include <bit>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <initializer_list>

#include "cuda/device/warp/exp2.h"

void jax_attn::sim::report_unfinished_value() { std::abort(); }

int main() {
  using jax_attn::warp::polynomial_exp2;
  // Every float from this one up. Below it, the result is within 7e-4 of 1, and some are left out.
  constexpr uint32_t kDense = std::bit_cast<uint32_t>(0x1p-10f), kSparseStep = 1021;
  double worst = 0.0;
  long count = 0;
  for (uint32_t bits = 0; std::bit_cast<float>(bits) <= 127.0f;
       bits += bits < kDense ? kSparseStep : 1, ++count) {
    const float x = std::bit_cast<float>(bits);
    const float2 both = polynomial_exp2({x, -x});
    const double exact = std::exp2(double{x});
    const double errors[] = {both.x / exact - 1, x <= 126.0f ? both.y * exact - 1 : 0.0};
    for (const double error : errors)
      worst = std::abs(error) <= worst || std::isnan(worst) ? worst : std::abs(error);
  }
  std::printf("%ld %g", count, worst);
  for (const float x : {0.0f, -126.4f, -126.6f, -127.0f, -1e30f, -INFINITY, NAN})
    std::printf(" %a", polynomial_exp2({x, x}).y);
}
