// The steps of a backward block, and the gradients that they end with.
#pragma once

#include "cuda/device/few_keys/config.h"
#include "cuda/device/warp/global_rows.h"

namespace jax_attn::few_keys {

// One tile of queries of one head; see BackwardWork.
struct Step {
  int item;
  int sequence;  // its number among the Sequences
  int head;
  int tile;
  int left;  // of the item's steps, after this one

  JAX_ATTN_DEVICE static Step first_of(const BackwardParams& params, uint32_t item) {
    const auto& [items, parts, query_tiles, steps] = params.work;
    const uint32_t key_heads = params.problem.key_heads, share = ceil_div(steps, parts);
    const uint32_t rest = item / key_heads, first = rest % parts * share;
    return {int(item), int(rest / parts),
            int(item % key_heads * params.problem.group_size() + first / query_tiles),
            int(first % query_tiles), int(lesser(share, steps - first)) - 1};
  }

  JAX_ATTN_DEVICE Step next(const BackwardParams& params) const {
    if (left == 0) return first_of(params, item + ptx::block_count());
    const bool ends_head = tile + 1 == params.work.query_tiles;
    return {item, sequence, head + ends_head, ends_head ? 0 : tile + 1, left - 1};
  }

  JAX_ATTN_DEVICE bool exists(const BackwardParams& params) const {
    return item < params.work.items;
  }
};

// Of a warp's 16 queries.
template <class Element, class Gradient>
JAX_ATTN_DEVICE void store_query_gradient(const BackwardParams& params, const Sequence& sequence,
                                          int head, int first_query, Gradient& d_query) {
  const Problem& problem = params.problem;
  d_query.scale(params.buffers.query_gradient_factor(problem, sequence.batch));
  store(warp::GlobalRows<Element>::of(params.buffers.d_query, problem.query_layout(),
                                      sequence.batch, head, sequence.queries)
            .from(first_query),
        d_query);
}

// Of a warp's 16 keys, after an item's last step. It leaves the sums cleared for the next.
template <class Element, class Gradient>
JAX_ATTN_DEVICE void store_key_gradients(const BackwardParams& params, const Sequence& sequence,
                                         int head, int first_key, Gradient& d_key,
                                         Gradient& d_value) {
  const Problem& problem = params.problem;
  const BackwardBuffers& buffers = params.buffers;
  const auto own_keys = [&]<class T>(T* data, Layout layout) {
    return warp::GlobalRows<T>::of(data, layout, sequence.batch, problem.key_head(head),
                                   sequence.keys)
        .from(first_key);
  };
  const float gain = buffers.gain_in<Element>(sequence.batch);
  d_key.scale(problem.scale(sequence.batch) * BackwardBuffers::inverse_of(gain));
  d_value.scale(problem.dropout.gain);
  if (const passes::KeySums& sums = params.key_sums) {
    add(own_keys(sums.keys, problem.key_layout()), d_key);
    add(own_keys(sums.values, problem.value_layout()), d_value);
  } else {
    store(own_keys(static_cast<Element*>(buffers.d_key), problem.key_layout()), d_key);
    store(own_keys(static_cast<Element*>(buffers.d_value), problem.value_layout()), d_value);
  }
  d_key.clear(), d_value.clear();
}

}  // namespace jax_attn::few_keys
