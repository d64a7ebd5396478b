// Stands in for CUDA's header of this name, and for nvcc's keywords.
#pragma once

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)

struct alignas(8) float2 {
  float x, y;
};

struct alignas(16) float4 {
  float x, y, z, w;
};

struct alignas(8) uint2 {
  unsigned x, y;
};

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

struct dim3 {
  constexpr dim3(unsigned blocks_or_threads = 1) : x(blocks_or_threads) {}
  unsigned x;  // only one-dimensional launches are modelled
};
