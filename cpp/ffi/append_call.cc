#include <climits>

#include "ffi/append_call.h"
#include "ffi/cache_reader.h"

namespace jax_attn::ffi {

DecodedAppend decode_append(const Call& raw) {
  constexpr uint32_t kScales = 1 << 0;  // of `optional_operands` and of `optional_results`

  Reader reader(raw);
  const bool heads_first = reader.attribute<bool>("heads_first", false);
  const CacheReader pool(reader.operand("pages"), true, heads_first);
  const NamedBuffer rows = reader.operand("new"), table = reader.operand("page_table");
  const auto [entries, tokens, heads, head_size] = rows.sizes<4>();
  const int sequences = table.sizes<3>()[1], per_entry = table.sizes<3>()[2];
  if (pool.pools() != entries || pool.heads() != heads)
    rows.reject_shape("the entries and heads of the pages");
  if (pool.rows() > INT_MAX || double(entries) * tokens * heads > INT_MAX ||
      int64_t{per_entry} * pool.slots() > kMaxPosition) {
    reject("the pages and the new tokens may have 2^31 rows, and a sequence 2^30 tokens");
  }

  AppendCall call{rows.element_type(),   entries, tokens, sequences, heads, head_size,
                  rows.data(rows.type())};
  call.pages = {table.data<int32_t>(DataType::S32, {entries, sequences, per_entry}), per_entry,
                pool.slots(), pool.pages()};
  call.lengths = reader.operand("lengths").data<int32_t>(DataType::S32, {entries, sequences});
  call.offsets = reader.operand("offsets").data<int32_t>(DataType::S32, {entries, sequences + 1});
  call.values =
      CacheReader(reader.result("pages"), true, heads_first).data(pool, head_size, rows.type());
  call.strides = pool.strides();

  std::optional<NamedBuffer> scales;
  if (reader.has_operand(kScales)) scales = reader.operand("scales");
  if (reader.has_result(kScales)) {
    scales = reader.result("scales");
    call.new_scales = scales->data(scales->type());
  }
  call.quantisation = pool.quantisation(scales);
  if (call.quantisation.format == CacheFormat::kNvFloat4 && !call.new_scales)
    reject("the scales of NVFP4 must be a result");
  const int family = reader.attribute<int32_t>("family", 0);
  reader.finish();
  return {call, family};
}

}  // namespace jax_attn::ffi
