#include <cstring>
#include <vector>

#include "core/cache_quantiser.h"
#include "cpu/append.h"
#include "cpu/convert.h"

namespace jax_attn::cpu {

namespace {

void quantise(const AppendCall& call, const std::vector<float>& row,
              const AppendCall::Target& target) {
  const CacheFormat format = call.quantisation.format;
  if (format == CacheFormat::kNvFloat4) {
    const int blocks = call.head_size / kNvFloat4Block;
    uint8_t* const scales = static_cast<uint8_t*>(call.new_scales) + target.scale_row * blocks;
    for (int block = 0; block < blocks; ++block) {
      const int first = block * kNvFloat4Block;
      scales[block] = cache_format::to_nvfloat4(&row[first], target.values + first / 2);
    }
    return;
  }
  uint32_t largest = 0;
  for (const float x : row) largest = greater(largest, magnitude_bits(x));
  const float scale =
      call.new_scales ? cache_format::row_scale(format, largest) : call.fixed_scale(target);
  if (call.new_scales) static_cast<float*>(call.new_scales)[target.scale_row] = scale;
  for (int i = 0; i < call.head_size; ++i)
    target.values[i] = cache_format::to_byte(format, row[i], scale);
}

}  // namespace

void append(const AppendCall& call) {
  std::vector<float> widened(call.head_size);
  with_element(call.element_type, [&]<class Element>(Element) {
    for (int row = 0; row < call.row_count(); ++row) {
      const AppendCall::Target target = call.target_of(row);
      if (!target.exists) continue;
      const Element* const source =
          static_cast<const Element*>(call.rows) + int64_t{row} * call.head_size;
      if (call.quantisation) {
        for (int i = 0; i < call.head_size; ++i) widened[i] = widen(source[i]);
        quantise(call, widened, target);
      } else {
        std::memcpy(target.values, source, call.row_bytes());
      }
    }
  });
}

}  // namespace jax_attn::cpu
