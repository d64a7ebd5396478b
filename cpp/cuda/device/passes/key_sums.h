// Rounds the float32 sums of dK and dV, a chunk a thread. Those of the keys are numbered first.
#pragma once

#include <cstdint>

#include "cuda/device/passes/config.h"
#include "cuda/device/warp/chunks.h"

namespace jax_attn::passes {

template <class Element>
JAX_ATTN_DEVICE void run_kernel(RoundKeySums<Element> kernel, const RoundingParams& params) {
  const auto& [problem, sums, d_key, d_value] = params;
  const int64_t thread = int64_t{ptx::block_index()} * kernel.kThreads + ptx::thread_index();
  const int64_t first = thread * warp::kChunkElements<Element>;
  const int64_t keys = sums.layout(problem.key_layout()).size();
  const bool is_key = first < keys;
  const Layout layout = is_key ? problem.key_layout() : problem.value_layout();
  const int64_t source = is_key ? first : first - keys;
  if (source >= sums.layout(layout).size()) return;

  int64_t target = source;
  if (sums.tail.size() > 0) {
    const auto row = sums.tail.row<Side::kKeys>(problem, uint32_t(source) / layout.head_size);
    if (!row.exists) return;
    const auto [batch, key, head] = row.result;
    target = layout.offset(batch, key, head) + uint32_t(source) % layout.head_size;
  }
  const auto own = warp::Run<float, 8>::at((is_key ? sums.keys : sums.values) + source);
  ptx::store_global(
      reinterpret_cast<uint4*>(static_cast<Element*>(is_key ? d_key : d_value) + target),
      uint4{ptx::pack<Element>(own[0], own[1]), ptx::pack<Element>(own[2], own[3]),
            ptx::pack<Element>(own[4], own[5]), ptx::pack<Element>(own[6], own[7])});
}

}  // namespace jax_attn::passes
