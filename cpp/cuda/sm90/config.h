// Tile sizes of the Hopper kernels. docs/architecture.md explains the loops that they shape.
#pragma once

#include "cuda/sm90/warpgroup.h"

namespace jax_attn::sm90 {

inline constexpr int kMaxSharedBytes = 227 * 1024;

// A block of one producer warpgroup, which gives its registers away, and the consumers.
template <int kConsumerCount>
struct Roles {
  static_assert(kConsumerCount == 2 || kConsumerCount == 3, "the registers are shared out by hand");

  static constexpr int kConsumers = kConsumerCount;
  static constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
  static constexpr int kThreads = (1 + kConsumers) * kWarpgroupThreads;
  static constexpr int kProducerRegisters = kConsumers == 2 ? 24 : 32;
  static constexpr int kConsumerRegisters = kConsumers == 2 ? 240 : 160;
};

// Forward tiles. A consumer takes 64 of the queries.

// At this head size the exponentials take as long as the products, so a third consumer pays.
struct Forward64 {
  static constexpr int kHeadSize = 64, kQueryTile = 192, kKeyTile = 128;
  static constexpr int kStages = 3, kQueryStages = 2;
  static constexpr bool kQueryInRegisters = false;
};

// For sequences that would leave much of a 192-row tile empty.
struct Forward64Short {
  static constexpr int kHeadSize = 64, kQueryTile = 128, kKeyTile = 128;
  static constexpr int kStages = 4, kQueryStages = 2;
  static constexpr bool kQueryInRegisters = false;
  static constexpr float kCostPerRow = 1.14f;  // measured, against Forward64
};

// Queries in registers spare a fifth of the traffic in shared memory, and so some power.
struct Forward128 {
  static constexpr int kHeadSize = 128, kQueryTile = 128, kKeyTile = 128;
  static constexpr int kStages = 3, kQueryStages = 1;
  static constexpr bool kQueryInRegisters = true;
};

// The widest key tile that fits twice.
struct Forward256 {
  static constexpr int kHeadSize = 256, kQueryTile = 128, kKeyTile = 80;
  static constexpr int kStages = 2, kQueryStages = 1;
  static constexpr bool kQueryInRegisters = false;
};

// Backward tiles. The registers bound them: dK and dV stay there, beside two tiles of scores.

struct Backward64 {
  static constexpr int kHeadSize = 64, kQueryTile = 128, kKeyTile = 128;
  static constexpr int kStages = 2, kKeyStages = 2;
  static constexpr bool kPreloadStatistics = false;
};

struct Backward128 {
  static constexpr int kHeadSize = 128, kQueryTile = 64, kKeyTile = 128;
  static constexpr int kStages = 4, kKeyStages = 1;
  static constexpr bool kPreloadStatistics = true;
};

struct Backward256 {
  static constexpr int kHeadSize = 256, kQueryTile = 64, kKeyTile = 64;
  static constexpr int kStages = 2, kKeyStages = 1;
  static constexpr bool kPreloadStatistics = true;
};

}  // namespace jax_attn::sm90
