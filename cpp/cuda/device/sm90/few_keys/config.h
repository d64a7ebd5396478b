// The Hopper backward kernel for up to 128 keys.
#pragma once

#include "cuda/device/few_keys/config.h"
#include "cuda/device/sm90/config.h"

namespace jax_attn::sm90 {

using FewKeysRoles = Roles<2>;

// Two tiles of scores leave registers for dK and dV of only this head size.
struct FewKeysTiles : Heads<64> {
  static constexpr int kSize = FewKeysRoles::kConsumers * kWarpgroupRows;
  static constexpr int kKeyStages = 2, kQueryStages = 3;
};

struct FewKeysParams {
  SideMaps keys;
  SideMaps queries;
  few_keys::BackwardParams call;
};

template <class Element>
struct FewKeysStorage;

// Of the tile's keys it scores only the last `kKeys`. A call takes the first that has enough.
template <int kKeysT>
struct ScoredKeys {
  static constexpr int kKeys = kKeysT;
};
using FewKeysVariants = TypeList<ScoredKeys<80>, ScoredKeys<128>>;

template <class Element, int kKeys>
struct FewKeysBackward : PersistentKernel<FewKeysParams, FewKeysStorage<Element>, FewKeysRoles> {};

}  // namespace jax_attn::sm90
