#include <utility>

#include "ffi/described_call.h"

namespace jax_attn::ffi {

namespace {

// Any other dtype is one that the decoder rejects by the array's name.
XLA_FFI_DataType data_type(const std::string& name) {
  static const std::map<std::string, XLA_FFI_DataType> kTypes{
      {"bool", XLA_FFI_DataType_PRED},
      {"uint8", XLA_FFI_DataType_U8},
      {"int32", XLA_FFI_DataType_S32},
      {"uint32", XLA_FFI_DataType_U32},
      {"float16", XLA_FFI_DataType_F16},
      {"bfloat16", XLA_FFI_DataType_BF16},
      {"float32", XLA_FFI_DataType_F32},
      {"int8", XLA_FFI_DataType_S8},
      {"float8_e4m3fn", XLA_FFI_DataType_F8E4M3FN}};
  return kTypes.contains(name) ? kTypes.at(name) : XLA_FFI_DataType_INVALID;
}

template <class Pointer, class T>
std::vector<Pointer> pointers_to(std::vector<T>& items) {
  std::vector<Pointer> pointers;
  for (T& item : items) pointers.push_back(&item);
  return pointers;
}

}  // namespace

DescribedCall::DescribedCall(std::vector<ArrayType> operands, std::vector<ArrayType> results,
                             std::map<std::string, Attribute> attributes)
    : arrays_(operands),
      attributes_(std::move(attributes)),
      arg_types_(operands.size(), XLA_FFI_ArgType_BUFFER),
      ret_types_(results.size(), XLA_FFI_RetType_BUFFER) {
  arrays_.insert(arrays_.end(), results.begin(), results.end());
  for (ArrayType& array : arrays_) {
    buffers_.push_back({XLA_FFI_Buffer_STRUCT_SIZE, nullptr, data_type(array.dtype), &array,
                        std::ssize(array.shape), array.shape.data()});
  }
  for (auto& [name, attribute] : attributes_) {
    names_.push_back({name.data(), name.size()});
    auto& [dtype, bytes, is_array] = attribute;
    attr_types_.push_back(is_array ? XLA_FFI_AttrType_ARRAY : XLA_FFI_AttrType_SCALAR);
    if (is_array) {
      array_attributes_.push_back({data_type(dtype), bytes.size() / sizeof(int32_t), bytes.data()});
      attribute_pointers_.push_back(&array_attributes_.back());
    } else {
      scalars_.push_back({data_type(dtype), bytes.data()});
      attribute_pointers_.push_back(&scalars_.back());
    }
  }
  buffer_pointers_ = pointers_to<void*>(buffers_);
  name_pointers_ = pointers_to<XLA_FFI_ByteSpan*>(names_);

  args_ = {XLA_FFI_Args_STRUCT_SIZE, nullptr, std::ssize(operands), arg_types_.data(),
           buffer_pointers_.data()};
  rets_ = {XLA_FFI_Rets_STRUCT_SIZE, nullptr, std::ssize(results), ret_types_.data(),
           buffer_pointers_.data() + operands.size()};
  attrs_ = {XLA_FFI_Attrs_STRUCT_SIZE, nullptr,
            std::ssize(attributes_),   attr_types_.data(),
            name_pointers_.data(),     attribute_pointers_.data()};
}

}  // namespace jax_attn::ffi
