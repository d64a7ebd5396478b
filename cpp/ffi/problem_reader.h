// Builds and checks a Problem, from the operands and attributes that all attention targets share.
#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "core/decoding.h"
#include "core/requests.h"
#include "ffi/cache_reader.h"
#include "ffi/call.h"
#include "ffi/function_reader.h"
#include "ffi/reader.h"

namespace jax_attn::ffi {

// A row of one of call.h's tables. A name that is not there does not compile.
template <const auto& kTable>
struct Optional : OptionalPart {
  consteval Optional(const char* wanted) : OptionalPart{} {
    int index = 0;
    while (std::string_view(kTable[index].name) != wanted) ++index;
    name = kTable[index].name, feature = kTable[index].feature, bit = 1u << index;
  }

  uint32_t bit = 0;
};

using OptionalOperand = Optional<kOptionalOperands>;
using OptionalResult = Optional<kOptionalResults>;

// As Options::read asks for them.
struct OptionAttributes {
  Reader& reader;
  uint32_t& features;

  template <class T>
  void required(const char* name, T& field) {
    field = reader.attribute<T>(name);
  }

  template <class T>
  void optional(const char* name, T& field, Feature feature) {
    field = reader.attribute<T>(name, T{});
    if (field != T{}) features |= feature;
  }
};

class ProblemReader : public Reader {
 public:
  ProblemReader(const Call& call, std::span<const char* const> required, bool is_forward)
      : Reader(call), required_(required) {
    const NamedBuffer queries = given("query"), keys = given("key"), values = given("value");
    read_attributes();
    const bool takes_caches = is_forward || problem.selects_keys;
    if (takes_caches) page_table_ = if_given("page_table");
    if ((problem.heads_first || problem.selects_keys) && !page_table_)
      reject("heads_first and selects_keys need a page table");
    const CacheReader key_cache(keys, bool(page_table_), problem.heads_first),
        value_cache(values, bool(page_table_), problem.heads_first);
    read_sizes(queries, value_cache);
    query = array(queries, problem.query_layout());
    key = takes_caches ? key_cache.data(value_cache, problem.head_size, type_)
                       : array(keys, problem.key_layout().with_batch(problem.key_batch));
    value = takes_caches ? value_cache.data(value_cache, problem.stored_value_size(), type_)
                         : values.data(type_);
    read_offsets();
    read_per_entry_operands();
    read_per_token_operands();
    read_functions();
    check_combination();
    if (takes_caches) read_cache(key_cache, value_cache);
    if (problem.selects_keys) check_selection();
  }

  NamedBuffer given(const char* name) {
    return operand_at(std::ranges::find(required_, std::string_view(name)) - required_.begin(),
                      name);
  }

  std::optional<NamedBuffer> if_given(OptionalOperand which) {
    if (!has_operand(which.bit)) return std::nullopt;
    problem.features |= which.feature;
    return operand_at(required_.size() + optional_operands_before(which.bit), which.name);
  }

  bool wants(OptionalResult which) {
    if (!has_result(which.bit)) return false;
    problem.features |= which.feature;
    return true;
  }

  void* array(const NamedBuffer& buffer, Layout layout) const {
    return buffer.data(type_, {layout.batch, layout.length, layout.heads, layout.head_size});
  }

  float* per_row(const NamedBuffer& buffer) const {
    return buffer.data<float>(DataType::F32, {problem.batch, problem.query_heads, problem.queries});
  }

  const uint8_t* flag(OptionalOperand which) {
    return optional<uint8_t>(which, DataType::PRED, {});
  }

  const float* per_entry(OptionalOperand which) {
    return optional<float>(which, DataType::F32, {problem.batch});
  }

  const float* per_row_if_given(OptionalOperand which) {
    const auto buffer = if_given(which);
    return buffer ? per_row(*buffer) : nullptr;
  }

  template <class Buffers>
  Decoded<Buffers> with(const Buffers& buffers) {
    const int family = attribute<int32_t>("family", 0);
    const Rounding rounding = read_rounding();
    return {problem, buffers, family, rounding, finish()};
  }

  Problem problem{};
  const void* query;
  const void* key;
  const void* value;

 private:
  using Shape = std::vector<int64_t>;

  bool is_ragged() const { return page_table_ && problem.is_packed(); }

  // Of an array that has a row of this shape for each sequence of a cache.
  Shape per_sequence(Shape row) const {
    if (is_ragged()) row.insert(row.begin(), problem.boundaries - 1);
    row.insert(row.begin(), problem.batch);
    return row;
  }

  void read_per_entry_operands() {
    const int batch = problem.batch;
    problem.scales = per_entry("scales");
    problem.query_lengths = integers("query_lengths", {batch});
    problem.key_lengths = integers("key_lengths", per_sequence({}));
    problem.bands = integers("bands", {batch, 2});
  }

  void read_per_token_operands() {
    const int batch = problem.batch, heads = problem.query_heads;
    problem.query_segments = integers("query_segments", {batch, problem.queries});
    problem.key_segments = integers("key_segments", {batch, problem.keys});
    problem.sinks = optional<float>("sinks", DataType::F32, {batch, heads});
    read_mask_and_bias();
    problem.dropout.query_words =
        optional<uint32_t>("query_words", DataType::U32, {batch, heads, problem.queries});
    problem.dropout.key_words =
        optional<uint32_t>("key_words", DataType::U32, {batch, problem.keys});
  }

  void read_cache(const CacheReader& keys, const CacheReader& values) {
    problem.group = Divisor::of(problem.group_size());
    problem.cache_strides = values.strides();
    problem.key_quantisation = keys.quantisation(if_given("key_scales"));
    problem.value_quantisation = problem.is_latent()
                                     ? problem.key_quantisation
                                     : values.quantisation(if_given("value_scales"));
    if (problem.is_latent()) value = key;
    if (page_table_) read_pages(values);
    if (!page_table_ && !needs_serving(problem)) return;
    if (problem.key_offsets || problem.has_pattern() || problem.mask_function || problem.bias ||
        problem.dropout) {
      reject("pages and quantised caches take no key offsets, segments, mask, bias or dropout");
    }
    if (wants("max_logits")) reject("pages and quantised caches give no largest logits");
    if (!has_countable_rows(problem) || (needs_serving(problem) && !has_countable_cache(problem))) {
      reject("such a call may have 2^29 queries of all heads, and 2^31 keys of all heads");
    }
  }

  void read_pages(const CacheReader& pool) {
    const NamedBuffer& table = *page_table_;
    const int per_entry = is_ragged() ? table.sizes<3>()[2] : table.sizes<2>()[1];
    if (int64_t{greater(per_entry, pool.pages())} * pool.slots() > kMaxPosition) {
      reject("a pool, and a row of the page table, may have 2^30 tokens");
    }
    problem.pages = {table.data<int32_t>(DataType::S32, per_sequence({per_entry})), per_entry,
                     pool.slots(), pool.pages()};
    problem.keys = per_entry * pool.slots();
    if (const auto draft = if_given("draft_mask")) {
      const int size = is_ragged() ? draft->sizes<4>()[3] : draft->sizes<3>()[2];
      problem.draft = {draft->data<uint8_t>(DataType::PRED, per_sequence({size, size})), size};
    }
    if (is_ragged()) problem.features |= kRagged;
    if (pool.slots() % Pages::kSizeMultiple != 0) problem.features |= kSmallPages;
    if (problem.reproducible) problem.features |= kReproduciblePages;
  }

  // With pages, `keys` is not yet what it will be.
  void read_sizes(const NamedBuffer& queries, const CacheReader& values) {
    const auto [batch, length, heads, head_size] = queries.sizes<4>();
    const int value_batch = values.pools(), key_heads = values.heads();
    if (heads % key_heads != 0) reject("the key heads must divide the query heads");
    type_ = queries.type();
    problem.element_type = queries.element_type();
    if (problem.element_type == ElementType::kFloat32) problem.features |= kFloat32;
    problem.batch = batch;
    problem.queries = length;
    problem.keys = values.slots();
    problem.query_heads = heads;
    problem.key_heads = key_heads;
    problem.head_size = head_size;
    problem.value_head_size = values.channels();
    if (const int size = attribute<int32_t>("value_size", 0); size != 0) {
      if (!page_table_ || size < 0 || size > head_size)
        reject("value_size needs a page table, and must be from 1 to the keys' head size");
      problem.value_head_size = size, problem.features |= kLatent;
    }
    problem.key_batch = value_batch;
    problem.key_sharers = attribute<int32_t>("key_sharers", 1);
    if (problem.key_sharers < 1 || batch % (int64_t{value_batch} * problem.key_sharers) != 0) {
      reject("the batch of the values, times key_sharers, must divide that of the queries");
    }
  }

  void read_attributes() {
    OptionAttributes attributes{*this, problem.features};
    problem.read(attributes);
    attribute<bool>("rescale_always", false);  // stored programs may have it; it changed no bit
    problem.dropout.threshold = attribute<uint32_t>("dropout_threshold", 0);
    problem.dropout.gain = attribute<float>("dropout_gain", 1.0f);
  }

  Rounding read_rounding() {
    const int32_t number = attribute<int32_t>("rounding", 0);
    if (number < 0 || number > int32_t(Rounding::kTowardZero)) reject("rounding must be 0, 1 or 2");
    return Rounding{number};
  }

  void read_offsets() {
    const auto offsets = if_given("query_offsets");
    if (!offsets) return;
    problem.boundaries = offsets->sizes<2>()[1];
    problem.query_offsets =
        offsets->data<int32_t>(DataType::S32, {problem.batch, problem.boundaries});
    problem.key_offsets = integers("key_offsets", {problem.batch, problem.boundaries});
  }

  void read_mask_and_bias() {
    const int queries = attribute<int32_t>("block_queries", 1),
              keys = attribute<int32_t>("block_keys", 1);
    constexpr Interval kSizes{1, kMaxPosition};
    if (!kSizes.contains(queries) || !kSizes.contains(keys) || count_ones(uint32_t(keys)) != 1 ||
        (1 < keys && keys < kWordBits)) {
      reject("block_queries must be positive, and block_keys 1 or a power of two from 32");
    }
    const auto bits = [&](OptionalOperand which) {
      const auto buffer = if_given(which);
      if (!buffer) return BitMask{};
      return BitMask{buffer->data<uint32_t>(DataType::U32),
                     broadcast(*buffer, ceil_div(problem.queries, queries),
                               ceil_div(ceil_div(problem.keys, keys), kWordBits)),
                     Divisor::of(queries), 31 - leading_zeros(keys)};
    };
    problem.mask = bits("mask");
    problem.blocks = {bits("shown_blocks"), bits("full_blocks")};
    if (problem.mask && keys > 1) problem.blocks = {problem.mask, problem.mask};
    if (const auto bias = if_given("bias")) {
      problem.bias = {bias->data(bias->type()), bias->element_type(),
                      broadcast(*bias, problem.queries, problem.keys)};
    }
  }

  Broadcast broadcast(const NamedBuffer& buffer, int all_rows, int whole_row) const {
    const auto [batch, heads, rows, columns] = buffer.sizes<4>();
    const auto fits = [](int size, int whole) { return size == 1 || size == whole; };
    if (problem.batch % batch != 0 || !fits(heads, problem.query_heads) || !fits(rows, all_rows) ||
        !fits(columns, whole_row)) {
      buffer.reject_shape("one that broadcasts to " +
                          describe(Shape{problem.batch, problem.query_heads, all_rows, whole_row}));
    }
    return {batch, heads, rows, columns, problem.batch / batch};
  }

  void read_functions() {
    size_t next_operand = required_.size() + optional_operands();
    const auto function = [&](OptionalOperand which, const char* program, const char* captures,
                              char result_type) {
      const auto origins = if_given(which);
      if (!origins) return Function{};
      const uint32_t count = attribute<int32_t>(captures);
      if (count > Function::kMaxCaptures) reject("a function has too many captures");
      std::vector<NamedBuffer> arrays;
      while (arrays.size() < count) arrays.push_back(operand_at(next_operand++, "a capture"));
      const auto words = attribute<xla_ffi::Span<const int32_t>>(program);
      return checked_function({words.begin(), words.size()}, result_type, *origins, arrays,
                              problem);
    };
    problem.score_function = function("score_origins", "score_program", "score_captures", 'f');
    problem.mask_function = function("mask_origins", "mask_program", "mask_captures", 'b');
    if (!problem.score_function) return;
    const bool has_slope = Program(problem.score_function.program).header.slope != Program::kNone;
    problem.features |= has_slope ? kNonlinearFunction : kAdditiveFunction;
  }

  void check_combination() const {
    if (problem.score_function && problem.features & (kSoftCap | kBias))
      reject("a score function must include the soft cap and the bias");
    const bool needs_summary = problem.mask_function && !problem.is_packed();
    if ((problem.mask_function && problem.mask) ||
        (needs_summary ? !problem.blocks.shown || !problem.blocks.full
                       : bool(problem.features & kBlockSummary))) {
      reject("a mask function excludes a mask, and has both kinds of blocks unless it is packed");
    }
    if (is_ragged()) {
      if (problem.query_lengths || !problem.key_lengths)
        reject("a ragged batch has key lengths, and no query lengths");
      return;
    }
    if (!problem.query_offsets != !problem.key_offsets ||
        !problem.query_segments != !problem.key_segments ||
        !problem.dropout.query_words != !problem.dropout.key_words) {
      reject("offsets, segments and dropout words must come for both queries and keys");
    }
    if (problem.is_packed() &&
        (problem.query_lengths || problem.key_lengths || problem.has_pattern() || problem.bias)) {
      reject("packed sequences take no lengths, segments, mask or bias");
    }
  }

  void check_selection() const {
    constexpr uint32_t kAllowed =
        kSelectedKeys | kPages | kSmallPages | kLatent | kQuantisedCache | kFloat32;
    const bool has_band =
        problem.bands || problem.static_visibility().seen_by(0).size() < problem.keys;
    if (problem.queries != 1 || problem.pages.size != 1 || problem.key_batch != 1 || has_band ||
        problem.query_lengths || problem.key_lengths || problem.features & ~kAllowed) {
      reject(
          "selects_keys is for single queries and one pool of single keys, with no option but a "
          "scale and sinks");
    }
  }

  template <class T>
  const T* optional(OptionalOperand which, DataType type, const Shape& shape) {
    const auto buffer = if_given(which);
    return buffer ? buffer->data<T>(type, shape) : nullptr;
  }

  const int32_t* integers(OptionalOperand which, const Shape& shape) {
    return optional<int32_t>(which, DataType::S32, shape);
  }

  const std::span<const char* const> required_;
  std::optional<NamedBuffer> page_table_;
  DataType type_;
};

}  // namespace jax_attn::ffi
