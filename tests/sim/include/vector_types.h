// Stands in for CUDA's header of this name, and for nvcc's keywords.
#pragma once

#include "cuda/device/vectors.h"

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)

struct dim3 {
  constexpr dim3(unsigned blocks_or_threads = 1) : x(blocks_or_threads) {}
  unsigned x;  // only one-dimensional launches are modelled
};
