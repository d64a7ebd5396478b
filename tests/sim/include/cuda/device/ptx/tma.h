// The model of cpp/cuda/device/ptx/tma.h; see machine/tma.cc.
#pragma once

#include <cstdint>

#include "cuda/device/ptx/async_copy.h"
#include "cuda/device/ptx/mbarrier.h"
#include "cuda/device/tensor_map.h"

namespace jax_attn::ptx {

void prefetch_tensor_map(const TensorMap& map);
void tma_load(uint32_t destination, const TensorMap& map, int x, int y, int z, int w,
              Mbarrier& barrier);
inline void tma_load(CachePolicy, uint32_t destination, const TensorMap& map, int x, int y, int z,
                     int w, Mbarrier& barrier) {
  tma_load(destination, map, x, y, z, w, barrier);
}
void tma_prefetch(const TensorMap& map, int x, int y, int z, int w);
void bulk_load(uint32_t destination, const void* source, int bytes, Mbarrier& barrier);

}  // namespace jax_attn::ptx
