// The descriptors of a matrix product and of its operands. A step is 32 bytes of terms of the sum.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/element.h"
#include "core/portability.h"

namespace jax_attn::sm100 {

inline constexpr int kStepBytes = 32, kPanelRowBytes = 128, kAtomRows = 8;
inline constexpr int kTensorLanes = 128, kTensorColumns = 512;

enum class Swizzle : uint64_t { kNone = 0, k128Bytes = 2 };

// `offset` is apart so that a kernel computes the address's part once, and adds constants.
JAX_ATTN_INLINE constexpr uint64_t describe_shared(uint32_t address, int offset, int leading_bytes,
                                                   int stride_bytes, Swizzle swizzle) {
  constexpr uint32_t kUnit = 16, kAddresses = 1 << 18;  // above those is a block's rank
  constexpr uint64_t kVersion = uint64_t{1} << 46;
  const uint32_t low =
      address % kAddresses / kUnit + (offset / kUnit + (leading_bytes / kUnit << 16));
  return static_cast<uint64_t>(swizzle) << 61 | kVersion | uint64_t(stride_bytes / kUnit) << 32 |
         low;
}

// A SharedTile of `kRows` that is summed along its columns.
template <int kRows>
struct TileRows {
  static constexpr bool kTransposed = false;

  JAX_ATTN_INLINE static constexpr uint64_t at(uint32_t address, int step) {
    const int byte = step * kStepBytes;
    const int offset = byte / kPanelRowBytes * kRows * kPanelRowBytes + byte % kPanelRowBytes;
    return describe_shared(address, offset, 16, kAtomRows * kPanelRowBytes, Swizzle::k128Bytes);
  }
};

// One of 16-bit elements that is summed along its rows.
template <int kRows, int kColumns>
struct TileColumns {
  static constexpr bool kTransposed = true;

  JAX_ATTN_INLINE static constexpr uint64_t at(uint32_t address, int step) {
    constexpr int kToNextPanel = 2 * kColumns > kPanelRowBytes ? kRows * kPanelRowBytes : 0;
    return describe_shared(address, step * kStepBytes / 2 * kPanelRowBytes, kToNextPanel,
                           kAtomRows * kPanelRowBytes, Swizzle::k128Bytes);
  }
};

// An fp8::Matrix.
template <int kRows>
struct Chunks {
  static constexpr bool kTransposed = false;

  JAX_ATTN_INLINE static constexpr uint64_t at(uint32_t address, int step) {
    constexpr int kChunkBytes = 16;
    return describe_shared(address, step * kStepBytes * kRows, kChunkBytes * kRows,
                           kAtomRows * kChunkBytes, Swizzle::kNone);
  }
};

// What start_scale_copy reads of a ScaleTile.
JAX_ATTN_INLINE constexpr uint64_t describe_scales(uint32_t address) {
  return describe_shared(address, 0, 16, kAtomRows * 16, Swizzle::kNone);
}

// A row in each lane. Its second 64 terms may lie `kGap` columns further on.
template <int kGap = 0>
struct InTensorMemory {
  static constexpr bool kTransposed = false;

  JAX_ATTN_INLINE static constexpr uint32_t at(uint32_t address, int step) {
    constexpr int kStepColumns = kStepBytes / sizeof(uint32_t);
    return address + step * kStepColumns + step / 4 * kGap;
  }
};

// (kRows x kTerms) times (kTerms x kColumns), summed in float32. The sizes are those of all blocks.
template <class ElementT, int kBlocksT, int kRowsT, int kColumnsT, int kTermsT, class AT, class BT>
struct Product {
  using Element = ElementT;
  using A = AT;
  using B = BT;
  static constexpr int kBlocks = kBlocksT, kRows = kRowsT, kColumns = kColumnsT, kTerms = kTermsT;
  static constexpr int kSteps = kTerms * kElementBits<Element> / 8 / kStepBytes;

  JAX_ATTN_INLINE static constexpr uint32_t instruction(int step) {
    constexpr uint32_t kType =
        std::is_same_v<Element, BFloat16> || std::is_same_v<Element, NvFloat4>;
    constexpr uint32_t kCommon = kType << 7 | kType << 10 | A::kTransposed << 15 |
                                 B::kTransposed << 16 | kColumns / 8 << 17 | kRows / 16 << 24;
    constexpr uint32_t kFloatSums = 1 << 4, kScalesArePowersOfTwo = 1 << 23;
    // A word of scales serves four steps, each of which names its byte for B and for A.
    if (std::is_same_v<Element, MxFloat8>)
      return kCommon | kScalesArePowersOfTwo | step << 4 | step << 29;
    return std::is_same_v<Element, NvFloat4> ? kCommon : kCommon | kFloatSums;
  }
};

}  // namespace jax_attn::sm100
