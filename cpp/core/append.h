// One call of append_to_pages, as every back end receives it.
#pragma once

#include <cstdint>

#include "core/cache.h"
#include "core/element.h"
#include "core/pages.h"
#include "core/portability.h"

namespace jax_attn {

// Each entry has a pool of its own. The values of its integer arrays are not trusted.
struct AppendCall {
  ElementType element_type;
  int entries;
  int tokens;  // of an entry
  int sequences;
  int heads;
  int head_size;

  const void* rows;        // (entries, tokens, heads, head size)
  const int32_t* offsets;  // (entries, sequences + 1)
  const int32_t* lengths;  // (entries, sequences), with the new tokens
  Pages pages;

  void* values;
  RowStrides strides;
  Quantisation quantisation;
  void* new_scales;  // the quantisation's own, if they are computed; null if they are fixed

  JAX_ATTN_INLINE int row_count() const { return entries * tokens * heads; }

  JAX_ATTN_INLINE int row_bytes() const {
    return quantisation.row_bytes(head_size, bytes_of(element_type));
  }

  struct Target {
    bool exists = false;
    uint8_t* values;
    int64_t scale_row;
  };

  // A token outside all sequences or outside the table, or whose page does not exist, has none.
  JAX_ATTN_INLINE Target target_of(uint32_t row) const {
    const int head = row % heads, token = row / heads % tokens, entry = row / heads / tokens;
    const int32_t* const own = offsets + int64_t{entry} * (sequences + 1);
    if (token < own[0] || token >= own[sequences]) return {};
    int first = 0;
    for (int end = sequences; end - first > 1;) {
      const int middle = (first + end) / 2;
      (own[middle] <= token ? first : end) = middle;
    }
    const int sequence = entry * sequences + first;
    const int64_t position = int64_t{lengths[sequence]} - own[first + 1] + token;
    if (position < 0 || position >= pages.per_entry * pages.size) return {};
    const CachePlace place{entry, pages.id_at(sequence, position), int(position) % pages.size};
    if (place.page < 0 || place.page >= pages.count) return {};
    return {true,
            static_cast<uint8_t*>(values) + int64_t{strides.row_of(place, head)} * row_bytes(),
            quantisation.scale_strides.row_of(place, head)};
  }

  // Of an 8-bit row whose scale is not computed.
  JAX_ATTN_INLINE float fixed_scale(const Target& target) const {
    return static_cast<const float*>(quantisation.scales)[target.scale_row];
  }
};

}  // namespace jax_attn
