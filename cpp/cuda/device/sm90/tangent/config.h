// The tiles and parameters of the Hopper kernel for core/tangent.h.
#pragma once

#include "core/buffers.h"
#include "cuda/device/sm90/config.h"

namespace jax_attn::sm90 {

using TangentRoles = Roles<2>;

// A stage has four tiles, so shared memory bounds them.
template <int kHeadSize>
struct TangentTiles : Heads<kHeadSize> {
  static constexpr int kHeld = 128, kStreamed = kHeadSize == 64 ? 112 : 64;
  static constexpr int kStages = kHeadSize == 64 ? 3 : 2;
};

using TangentVariants =
    TypeList<Variant<TangentTiles<64>, Patterned>, Variant<TangentTiles<128>, Patterned>>;

// Of an input and its tangent.
struct DualMap {
  TensorMap primal;
  TensorMap tangent;
};

struct TangentParams {
  DualMap query;
  DualMap key;
  DualMap value;
  Problem problem;
  TangentBuffers buffers;
  gpu::WorkSource work;
};

template <class Element, class Tiles>
struct TangentStorage;

template <class Element, class Tiles>
struct Tangent : PersistentKernel<TangentParams, TangentStorage<Element, Tiles>, TangentRoles> {};

}  // namespace jax_attn::sm90
