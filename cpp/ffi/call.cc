#include "ffi/call.h"

#include "core/bias_gradient.h"
#include "core/decoding.h"
#include "core/key_sample.h"
#include "ffi/reader.h"

namespace jax_attn::ffi {
namespace {

// Builds the problem from what the forward and the backward call have in common.
class Decoder : public Reader {
 public:
  Decoder(const Call& call, bool takes_pages)
      : Reader(call), is_paged_(takes_pages && has(kPageTable)) {
    const NamedBuffer queries = operand("query"), keys = operand("key"), values = operand("value");
    read_sizes(queries, values);
    read_attributes();
    query = array(queries, problem.query_layout());
    key = cache(keys, problem.head_size);
    value = cache(values, problem.value_head_size);
  }

  void* array(const NamedBuffer& buffer, Layout layout) const {
    return buffer.data(type_, {layout.batch, layout.length, layout.heads, layout.head_size});
  }

  float* per_row(const NamedBuffer& buffer) const {
    return buffer.data<float>(DataType::F32, {problem.batch, problem.query_heads, problem.queries});
  }

  void read_per_entry_operands() {
    const int batch = problem.batch;
    problem.scales = per_entry(kScales, "scales");
    problem.query_lengths = integers(kQueryLengths, "query_lengths", {batch});
    problem.key_lengths = integers(kKeyLengths, "key_lengths", {batch});
    problem.bands = integers(kBands, "bands", {batch, 2});
  }

  void read_per_token_operands() {
    const int batch = problem.batch, heads = problem.query_heads;
    read_offsets();
    problem.query_segments = integers(kQuerySegments, "query_segments", {batch, problem.queries});
    problem.key_segments = integers(kKeySegments, "key_segments", {batch, problem.keys});
    problem.sinks = optional<float>(kSinks, "sinks", DataType::F32, {batch, heads});
    read_mask_and_bias();
    problem.dropout.query_words = optional<uint32_t>(kQueryWords, "query_words", DataType::U32,
                                                     {batch, heads, problem.queries});
    problem.dropout.key_words =
        optional<uint32_t>(kKeyWords, "key_words", DataType::U32, {batch, problem.keys});
    check_combination();
  }

  // Until here, `keys` was the length of a pool.
  void read_page_table() {
    if (!is_paged_) return;
    if (problem.is_packed() || problem.has_pattern() || problem.bias || problem.dropout) {
      reject("pages take no offsets, segments, mask, bias or dropout");
    }
    const NamedBuffer table = operand("page_table");
    Pages& pages = problem.pages;
    pages.per_entry = table.sizes<2>()[1];
    if (int64_t{pages.per_entry} * pages.size > kMaxPosition || !has_countable_rows(problem)) {
      reject("a paged call may have 2^30 keys for an entry, and 2^29 queries of all heads");
    }
    pages.table = table.data<int32_t>(DataType::S32, {problem.batch, pages.per_entry});
    problem.keys = pages.per_entry * pages.size;
  }

  BiasGradient bias_gradient() {
    if (!problem.bias) reject("d_bias needs a bias");
    const NamedBuffer buffer = result("d_bias");
    const int parts = buffer.sizes<5>()[0];
    Broadcast shape = problem.bias.shape;
    if (shape.rows == 1) shape.rows = lesser(problem.queries, BiasGradient::kFold);
    if (shape.columns == 1) shape.columns = lesser(problem.keys, BiasGradient::kFold);
    const BiasGradient target{
        buffer.data(buffer.type(), {parts, shape.batch, shape.heads, shape.rows, shape.columns}),
        buffer.element_type(), parts, shape};
    if (BiasGradientTile::count(target) > kMaxPosition ||
        BiasGradientTile::most_terms(problem, target) > kMaxPosition) {
      reject("the gradient of the bias has too many tiles for one call; split the batch");
    }
    return target;
  }

  Centring centring() {
    Centring own{};
    own.row_sums = per_row(result("row_sums"));
    const NamedBuffer centres = result("centres");
    own.count = centres.sizes<4>()[1];
    if (own.count != problem.queries &&
        (CentreTile::is_patterned(problem) || own.count < CentreTile::slots(problem).count())) {
      centres.reject_shape("room for a centre for each query or, without a pattern, for each tile");
    }
    own.centres = array(centres, own.layout(problem));
    own.centre_of_query =
        result("centre_of_query")
            .data<int32_t>(DataType::S32, {problem.batch, problem.key_heads, problem.queries});
    if (problem.soft_cap != 0.0f) {
      own.cap_sums = result("cap_sums")
                         .data<CapSums>(DataType::F32,
                                        {problem.batch, problem.query_heads, problem.queries, 2});
    }
    return own;
  }

  const float* per_entry(OptionalOperand which, const char* name) {
    return optional<float>(which, name, DataType::F32, {problem.batch});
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
  using Shape = std::initializer_list<int64_t>;

  void read_sizes(const NamedBuffer& queries, const NamedBuffer& values) {
    const auto [batch, length, heads, head_size] = queries.sizes<4>();
    const auto [value_batch, keys, key_heads, value_head_size] =
        is_paged_ ? read_pool_sizes(values) : values.sizes<4>();
    if (heads % key_heads != 0) reject("the key heads must divide the query heads");
    type_ = queries.type();
    problem.element_type = queries.element_type();
    problem.batch = batch;
    problem.queries = length;
    problem.keys = keys;
    problem.query_heads = heads;
    problem.key_heads = key_heads;
    problem.head_size = head_size;
    problem.value_head_size = value_head_size;
    problem.key_batch = value_batch;
    problem.key_sharers = attribute<int32_t>("key_sharers", 1);
    if (problem.key_sharers < 1 || batch % (int64_t{value_batch} * problem.key_sharers) != 0) {
      reject("the batch of the values, times key_sharers, must divide that of the queries");
    }
  }

  // As if each pool were one long sequence.
  std::array<int, 4> read_pool_sizes(const NamedBuffer& values) {
    std::array<int, 5> sizes{1};
    if (values.rank() == 5) {
      sizes = values.sizes<5>();
    } else {
      std::ranges::copy(values.sizes<4>(), sizes.begin() + 1);
    }
    const auto [pools, pages, page_size, heads, head_size] = sizes;
    if (page_size % Pages::kSizeMultiple != 0 || int64_t{pages} * page_size > kMaxPosition) {
      values.reject_shape("pages of a multiple of 16 tokens, and at most 2^30 in a pool");
    }
    problem.pages.size = page_size;
    problem.pages.count = pages;
    return {pools, pages * page_size, heads, head_size};
  }

  const void* cache(const NamedBuffer& buffer, int channels) const {
    const int entries = problem.key_batch, heads = problem.key_heads;
    const Pages& pages = problem.pages;
    if (!is_paged_) return array(buffer, {entries, problem.keys, heads, channels});
    return entries == 1 && buffer.rank() == 4
               ? array(buffer, {pages.count, pages.size, heads, channels})
               : buffer.data(type_, {entries, pages.count, pages.size, heads, channels});
  }

  void read_attributes() {
    problem.static_scale = attribute<float>("scale");
    problem.static_lower = attribute<int32_t>("lower");
    problem.static_upper = attribute<int32_t>("upper");
    problem.soft_cap = attribute<float>("soft_cap", 0.0f);
    problem.inverse_soft_cap = problem.soft_cap == 0.0f ? 0.0f : 1.0f / problem.soft_cap;
    problem.reproducible = attribute<bool>("reproducible", false);
    problem.is_part = attribute<bool>("is_part", false);
    problem.full_precision = attribute<bool>("full_precision", false);
    problem.quantises = attribute<bool>("fp8", false);
    problem.rescales_always = attribute<bool>("rescale_always", false);
    problem.dropout.threshold = attribute<uint32_t>("dropout_threshold", 0);
    problem.dropout.gain = attribute<float>("dropout_gain", 1.0f);
  }

  Rounding read_rounding() {
    const int32_t number = attribute<int32_t>("rounding", 0);
    if (number < 0 || number > int32_t(Rounding::kTowardZero)) reject("rounding must be 0, 1 or 2");
    return Rounding{number};
  }

  void read_offsets() {
    if (!has(kQueryOffsets)) return;
    const NamedBuffer offsets = operand("query_offsets");
    problem.boundaries = offsets.sizes<2>()[1];
    problem.query_offsets =
        offsets.data<int32_t>(DataType::S32, {problem.batch, problem.boundaries});
    problem.key_offsets = integers(kKeyOffsets, "key_offsets", {problem.batch, problem.boundaries});
  }

  void read_mask_and_bias() {
    if (has(kMask)) {
      const NamedBuffer mask = operand("mask");
      problem.mask = {mask.data<uint32_t>(DataType::U32),
                      broadcast(mask, ceil_div(problem.keys, kWordBits))};
    }
    if (has(kBias)) {
      const NamedBuffer bias = operand("bias");
      problem.bias = {bias.data(bias.type()), bias.element_type(), broadcast(bias, problem.keys)};
    }
  }

  Broadcast broadcast(const NamedBuffer& buffer, int whole_row) const {
    const auto [batch, heads, rows, columns] = buffer.sizes<4>();
    const auto fits = [](int size, int whole) { return size == 1 || size == whole; };
    if (problem.batch % batch != 0 || !fits(heads, problem.query_heads) ||
        !fits(rows, problem.queries) || !fits(columns, whole_row)) {
      buffer.reject_shape(
          "one that broadcasts to " +
          describe(Shape{problem.batch, problem.query_heads, problem.queries, whole_row}));
    }
    return {batch, heads, rows, columns, problem.batch / batch};
  }

  void check_combination() const {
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

  template <class T>
  const T* optional(OptionalOperand which, const char* name, DataType type, Shape shape) {
    return has(which) ? operand(name).data<T>(type, shape) : nullptr;
  }

  const int32_t* integers(OptionalOperand which, const char* name, Shape shape) {
    return optional<int32_t>(which, name, DataType::S32, shape);
  }

  const bool is_paged_;
  DataType type_;
};

}  // namespace

Decoded<ForwardBuffers> decode_forward(const Call& raw) {
  Decoder call(raw, /*takes_pages=*/true);
  const Problem& problem = call.problem;
  call.read_per_entry_operands();
  call.read_per_token_operands();
  call.read_page_table();
  return call.with(ForwardBuffers{
      .query = call.query,
      .key = call.key,
      .value = call.value,
      .out = call.array(call.result("out"), problem.out_layout()),
      .lse = call.per_row(call.result("lse")),
      .lse_remainder = problem.bias ? call.per_row(call.result("lse_remainder")) : nullptr});
}

Decoded<BackwardBuffers> decode_backward(const Call& raw) {
  Decoder call(raw, /*takes_pages=*/false);
  const Problem& problem = call.problem;
  BackwardBuffers buffers{};
  buffers.query = call.query;
  buffers.key = call.key;
  buffers.value = call.value;
  buffers.out = call.array(call.operand("out"), problem.out_layout());
  buffers.lse = call.per_row(call.operand("lse"));
  buffers.d_out = call.array(call.operand("d_out"), problem.out_layout());
  call.read_per_entry_operands();
  if (call.has(kLseCotangent)) buffers.d_lse = call.per_row(call.operand("d_lse"));
  call.read_per_token_operands();
  if (call.has(kLseRemainder)) buffers.lse_remainder = call.per_row(call.operand("lse_remainder"));
  if (!problem.bias != !buffers.lse_remainder) reject("bias and lse_remainder must come together");
  buffers.gains = call.per_entry(kGains, "gains");
  if (buffers.gains && problem.element_type != ElementType::kFloat16)
    reject("only float16 has gains");
  buffers.query_gradient_scales = call.per_entry(kQueryGradientScales, "query_gradient_scales");

  buffers.d_query = call.array(call.result("d_query"), problem.query_layout());
  buffers.d_key = call.array(call.result("d_key"), problem.key_layout());
  buffers.d_value = call.array(call.result("d_value"), problem.value_layout());
  if (call.has(kDelta)) buffers.delta = call.per_row(call.result("delta"));
  if (call.has(kBiasGradient)) buffers.d_bias = call.bias_gradient();
  if (call.has(kCentring)) buffers.centring = call.centring();
  return call.with(buffers);
}

AnyBuffer decode_workspace(const Call& call, size_t declared) {
  auto buffer = call.results.get<AnyBuffer>(declared);
  if (buffer.has_error()) reject("the workspace result is missing");
  return **buffer;
}

}  // namespace jax_attn::ffi
