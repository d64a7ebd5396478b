// A microbenchmark: how fast a multiprocessor takes base-2 exponentials.
#pragma once

#include <cstdint>

#include "cuda/device/kernel.h"

namespace jax_attn::probes {

enum class Exp2Form : int32_t { kFloat32, kBFloat16, kBFloat16Pair, kPolynomial };

// One block on each multiprocessor takes every number through x -> 2^-x, so many times over.
struct Exp2Probe {
  static constexpr int kThreads = 512;
  static constexpr int kPairsEach = 8;  // which are independent, and so hide all latency
  static constexpr int kNumbers = 2 * kPairsEach * kThreads;
  static constexpr int kMaxBlocks = 1024;

  Exp2Form form;
  int steps;
  const float* first;  // (kNumbers)
  float* last;         // (kNumbers)
  uint32_t* cycles;    // (kMaxBlocks): what each block took, and zeros after those
};

// It is launched with all of the shared memory, unused, to keep a second block off a
// multiprocessor.
template <Exp2Form>
struct Exp2 : Kernel<Exp2Probe, char, Exp2Probe::kThreads, 1> {};

}  // namespace jax_attn::probes
