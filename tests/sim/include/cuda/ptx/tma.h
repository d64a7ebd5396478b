// The model of cpp/cuda/ptx/tma.h; see machine/tma.cc.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "cuda/ptx/mbarrier.h"

namespace jax_attn::ptx {

void prefetch_tensor_map(const CUtensorMap& map);
void tma_load(uint32_t destination, const CUtensorMap& map, int x, int y, int z, int w,
              Mbarrier& barrier);
void tma_prefetch(const CUtensorMap& map, int x, int y, int z, int w);
void bulk_load(uint32_t destination, const void* source, int bytes, Mbarrier& barrier);

}  // namespace jax_attn::ptx
