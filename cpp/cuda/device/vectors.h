// CUDA's vector types, for the headers that a host compiler reads too.
#pragma once

#if !defined(__CUDACC__) && !defined(__VECTOR_TYPES_H__)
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
#endif
