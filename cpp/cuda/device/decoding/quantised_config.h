// The decoding kernel for quantised caches, on every GPU. It takes the tasks of the serving
// kernels.
//
// With few rows nearly all instructions go into converting the cache. So every warp does that, for
// a key head of its own and straight into the registers that mma.sync reads.
#pragma once

#include "core/feature_sets.h"
#include "cuda/device/mma/config.h"
#include "cuda/device/serving/config.h"

namespace jax_attn::decoding {

template <CacheFormat kFormatT, int kHeadSizeT>
struct QuantisedTiles {
  using Features = Serving;
  static constexpr CacheFormat kFormat = kFormatT;
  static constexpr int kHeadSize = kHeadSizeT, kValueSize = kHeadSize;
  static constexpr int kHeld = warp::kRows, kStreamed = serving::kSlabKeys,
                       kStages = kHeadSize > 128 ? 2 : 3;

  // Key heads at work on a multiprocessor, as the registers allow, and at most in one block.
  static constexpr int kResidentHeads = kHeadSize > 64 ? 8 : 12, kMaxBlockHeads = 4;

  // Of QuantisedStorage. The plan needs this to know how many blocks run at once.
  static constexpr int kHeadBytes =
      serving::kSides * kStages * kStreamed * (kHeadSize + sizeof(float)) + 256;
};

// Each further tile of rows converts the cache again, so a request with more goes to a serving
// kernel.
inline constexpr int kMostQuantisedRows = 2 * warp::kRows;

template <CacheFormat kFormat>
using QuantisedVariants = TypeList<QuantisedTiles<kFormat, 64>, QuantisedTiles<kFormat, 128>,
                                   QuantisedTiles<kFormat, 256>>;

using AllQuantisedVariants =
    TypeList<QuantisedVariants<CacheFormat::kFloat8>, QuantisedVariants<CacheFormat::kInt8>,
             QuantisedVariants<CacheFormat::kNvFloat4>>;

template <class Element, class Tiles>
struct QuantisedStorage;

// A block has the threads and the storage of `task_heads` key heads.
template <class Element, class Tiles>
struct Quantised : Kernel<serving::Params, QuantisedStorage<Element, Tiles>,
                          Tiles::kMaxBlockHeads * warp::kThreads,
                          Tiles::kResidentHeads / Tiles::kMaxBlockHeads> {
  static constexpr bool kStartsEarly = true;
};

}  // namespace jax_attn::decoding
