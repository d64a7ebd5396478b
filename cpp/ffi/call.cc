#include "ffi/call.h"

#include <algorithm>
#include <initializer_list>

namespace jax_attn::ffi {
namespace {

using xla_ffi::AnyBuffer;
using xla_ffi::DataType;
using Shape = std::initializer_list<int64_t>;

[[noreturn]] void reject(const std::string& message) { throw std::invalid_argument(message); }

template <class Sizes>
std::string describe(const Sizes& sizes) {
  std::string text;
  for (const int64_t size : sizes) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "(" + text + ")";
}

void* checked_data(AnyBuffer buffer, const std::string& name, DataType type, Shape shape) {
  if (buffer.element_type() != type) reject(name + " has the wrong element type");
  const auto sizes = buffer.dimensions();
  if (!std::equal(sizes.begin(), sizes.end(), shape.begin(), shape.end())) {
    reject(name + " has shape " + describe(sizes) + ", expected " + describe(shape));
  }
  return buffer.untyped_data();
}

ElementType element_type_of(DataType type) {
  if (type == DataType::F32) return ElementType::kFloat32;
  if (type == DataType::BF16) return ElementType::kBFloat16;
  if (type == DataType::F16) return ElementType::kFloat16;
  reject("query must be float32, bfloat16 or float16");
}

Layout layout_of(AnyBuffer buffer, const std::string& name) {
  const auto sizes = buffer.dimensions();
  const auto in_range = [](int64_t size) { return 0 < size && size <= kMaxPosition; };
  if (sizes.size() != 4 || !std::all_of(sizes.begin(), sizes.end(), in_range)) {
    reject(name + " has shape " + describe(sizes) + ", expected four sizes from 1 to " +
           std::to_string(kMaxPosition));
  }
  return {int(sizes[0]), int(sizes[1]), int(sizes[2]), int(sizes[3])};
}

// Takes a call's operands and results in order, and checks each against the problem.
class Reader {
 public:
  explicit Reader(const Call& call) : call_(call), unread_optional_(call.optional_operands) {
    const AnyBuffer query_buffer = operand_at(0, "query");
    const Layout query = layout_of(query_buffer, "query");
    const Layout value = layout_of(operand_at(2, "value"), "value");
    if (query.heads % value.heads != 0) reject("the key heads must divide the query heads");
    type_ = query_buffer.element_type();
    problem = {.element_type = element_type_of(type_),
               .batch = query.batch,
               .queries = query.length,
               .keys = value.length,
               .query_heads = query.heads,
               .key_heads = value.heads,
               .head_size = query.head_size,
               .value_head_size = value.head_size,
               .static_scale = call.scale,
               .static_lower = call.lower,
               .static_upper = call.upper,
               .scales = nullptr,
               .query_lengths = nullptr,
               .key_lengths = nullptr,
               .bands = nullptr};
  }

  AnyBuffer operand(const std::string& name) { return operand_at(next_operand_++, name); }

  AnyBuffer result(const std::string& name) {
    auto buffer = call_.results.get<AnyBuffer>(next_result_++);
    if (buffer.has_error()) reject("the result " + name + " is missing");
    return **buffer;
  }

  void* input(const std::string& name, Layout layout) { return array(operand(name), name, layout); }
  void* output(const std::string& name, Layout layout) { return array(result(name), name, layout); }

  float* row_values(AnyBuffer buffer, const std::string& name) const {
    return static_cast<float*>(checked_data(buffer, name, DataType::F32,
                                            {problem.batch, problem.query_heads, problem.queries}));
  }

  bool take(OptionalOperand which) {
    const bool present = unread_optional_ & which;
    unread_optional_ &= ~which;
    return present;
  }

  void read_per_sequence_operands() {
    const int batch = problem.batch;
    problem.scales = optional<float>(kScales, "scales", DataType::F32, {batch});
    problem.query_lengths =
        optional<int32_t>(kQueryLengths, "query_lengths", DataType::S32, {batch});
    problem.key_lengths = optional<int32_t>(kKeyLengths, "key_lengths", DataType::S32, {batch});
    problem.bands = optional<int32_t>(kBands, "bands", DataType::S32, {batch, 2});
  }

  void finish() const {
    if (unread_optional_ != 0 || next_operand_ != call_.operands.size()) {
      reject("the call has operands that this version does not know; upgrade jax_attn");
    }
  }

  Problem problem;

 private:
  AnyBuffer operand_at(size_t index, const std::string& name) const {
    const auto buffer = call_.operands.get<AnyBuffer>(index);
    if (buffer.has_error()) reject("the operand " + name + " is missing");
    return *buffer;
  }

  void* array(AnyBuffer buffer, const std::string& name, Layout layout) const {
    return checked_data(buffer, name, type_,
                        {layout.batch, layout.length, layout.heads, layout.head_size});
  }

  template <class T>
  const T* optional(OptionalOperand which, const std::string& name, DataType type, Shape shape) {
    if (!take(which)) return nullptr;
    return static_cast<const T*>(checked_data(operand(name), name, type, shape));
  }

  const Call& call_;
  uint32_t unread_optional_;
  DataType type_;
  size_t next_operand_ = 0;
  size_t next_result_ = 0;
};

}  // namespace

Decoded<ForwardBuffers> decode_forward(const Call& call) {
  Reader reader(call);
  const Problem& problem = reader.problem;
  const ForwardBuffers buffers{.query = reader.input("query", problem.query_layout()),
                               .key = reader.input("key", problem.key_layout()),
                               .value = reader.input("value", problem.value_layout()),
                               .out = reader.output("out", problem.out_layout()),
                               .lse = reader.row_values(reader.result("lse"), "lse")};
  reader.read_per_sequence_operands();
  reader.finish();
  return {problem, buffers};
}

Decoded<BackwardBuffers> decode_backward(const Call& call) {
  Reader reader(call);
  const Problem& problem = reader.problem;
  BackwardBuffers buffers{.query = reader.input("query", problem.query_layout()),
                          .key = reader.input("key", problem.key_layout()),
                          .value = reader.input("value", problem.value_layout()),
                          .out = reader.input("out", problem.out_layout()),
                          .lse = reader.row_values(reader.operand("lse"), "lse"),
                          .d_out = reader.input("d_out", problem.out_layout()),
                          .d_lse = nullptr,
                          .d_query = reader.output("d_query", problem.query_layout()),
                          .d_key = reader.output("d_key", problem.key_layout()),
                          .d_value = reader.output("d_value", problem.value_layout())};
  reader.read_per_sequence_operands();
  if (reader.take(kLseCotangent)) {
    buffers.d_lse = reader.row_values(reader.operand("d_lse"), "d_lse");
  }
  reader.finish();
  return {problem, buffers};
}

AnyBuffer decode_workspace(const Call& call, size_t declared) {
  auto buffer = call.results.get<AnyBuffer>(declared);
  if (buffer.has_error()) reject("the workspace result is missing");
  return **buffer;
}

}  // namespace jax_attn::ffi
