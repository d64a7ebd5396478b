// Tile sizes of the Hopper kernels.
#pragma once

#include "cuda/sm90/warpgroup.h"

namespace jax_attn::sm90 {

inline constexpr int kMaxSharedBytes = 227 * 1024;

// A block of one producer warpgroup, which gives its registers away, and the consumers.
template <int kConsumerCount>
struct Roles {
  static constexpr int kConsumers = kConsumerCount;
  static constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
  static constexpr int kThreads = (1 + kConsumers) * kWarpgroupThreads;
  static constexpr int kProducerRegisters = kConsumers == 2 ? 24 : 32;
  static constexpr int kConsumerRegisters = kConsumers == 2 ? 240 : 160;
};

template <int H, int M, int N, int S = 2, int QS = 1, int QR = 0, int TT = 1, int BR = 0, int RL = 0>
struct ForwardTiles {
  static constexpr int kHeadSize = H, kQueryTile = M, kKeyTile = N, kStages = S, kQueryStages = QS;
  static constexpr bool kQueryInRegisters = QR, kTakeTurns = TT, kBridge = BR, kRescaleLate = RL;
};

template <int H, int M, int N, int S = 2, int KS = 1, int ST = 1, int O = 0, int D = 0>
struct BackwardTiles {
  static constexpr int kHeadSize = H, kQueryTile = M, kKeyTile = N, kStages = S, kKeyStages = KS, kOrder = O;
  static constexpr bool kStageQueryGradient = ST, kDescending = D;
};

}  // namespace jax_attn::sm90
