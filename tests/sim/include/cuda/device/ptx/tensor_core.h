// The model of cpp/cuda/device/ptx/tensor_core.h; see machine/tensor_core.cc.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/element.h"
#include "cuda/device/ptx/mbarrier.h"

namespace jax_attn::sim {

// All that the instruction's name says of its operands. The rest is in its descriptor.
enum class MmaKind { kF16, kF8F6F4, kMxF8F6F4, kMxF4NvF4 };

struct TensorMma {
  MmaKind kind;
  int blocks;
  uint32_t result;
  bool a_is_in_tensor_memory;
  uint64_t a, b;
  uint32_t instruction;
  bool accumulates;
  uint32_t a_scales = 0, b_scales = 0;
};

void tensor_mma(const TensorMma& mma);
void copy_scales(uint32_t target, uint64_t source, int blocks);
void commit_mmas(ptx::Mbarrier& barrier, int blocks);

}  // namespace jax_attn::sim

namespace jax_attn::ptx {

template <class Element, int kBlocks, class A>
void start_mma(uint32_t result, A a, uint64_t b, uint32_t instruction, bool accumulates) {
  const auto kind = sizeof(Element) == 2 ? sim::MmaKind::kF16 : sim::MmaKind::kF8F6F4;
  sim::tensor_mma(
      {kind, kBlocks, result, std::is_same_v<A, uint32_t>, a, b, instruction, accumulates});
}

template <class Element, int kBlocks>
void start_scaled_mma(uint32_t result, uint64_t a, uint64_t b, uint32_t instruction,
                      bool accumulates, uint32_t a_scales, uint32_t b_scales) {
  const auto kind =
      std::is_same_v<Element, MxFloat8> ? sim::MmaKind::kMxF8F6F4 : sim::MmaKind::kMxF4NvF4;
  sim::tensor_mma(
      {kind, kBlocks, result, false, a, b, instruction, accumulates, a_scales, b_scales});
}

template <int kBlocks>
void start_scale_copy(uint32_t target, uint64_t source) {
  sim::copy_scales(target, source, kBlocks);
}

template <int kBlocks>
void commit_mmas(Mbarrier& barrier) {
  sim::commit_mmas(barrier, kBlocks);
}

}  // namespace jax_attn::ptx
