// A custom call that exists only as shapes, dtypes and attributes.
//
// It has the form in which XLA passes a real one, so that the plan reads it with the same decoder.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <vector>

#include "ffi/call.h"

namespace jax_attn::ffi {

struct ArrayType {
  std::string dtype;  // as NumPy names it
  std::vector<int64_t> shape;
};

struct Attribute {
  std::string dtype;
  std::string bytes;
  bool is_array;  // of int32
};

class DescribedCall {
 public:
  DescribedCall(std::vector<ArrayType> operands, std::vector<ArrayType> results,
                std::map<std::string, Attribute> attributes);
  DescribedCall(const DescribedCall&) = delete;

  // Its arrays are not null, but there is no memory behind them.
  Call call() const { return {{&args_, 0}, {&rets_, 0}, xla_ffi::Dictionary(&attrs_)}; }

 private:
  // XLA's structs point into these.
  std::vector<ArrayType> arrays_;
  std::map<std::string, Attribute> attributes_;  // sorted by name, as XLA has them
  std::vector<XLA_FFI_Buffer> buffers_;
  std::vector<XLA_FFI_ByteSpan> names_;
  std::deque<XLA_FFI_Scalar> scalars_;
  std::deque<XLA_FFI_Array> array_attributes_;
  std::vector<void*> buffer_pointers_, attribute_pointers_;
  std::vector<XLA_FFI_ByteSpan*> name_pointers_;
  std::vector<XLA_FFI_ArgType> arg_types_;
  std::vector<XLA_FFI_RetType> ret_types_;
  std::vector<XLA_FFI_AttrType> attr_types_;

  XLA_FFI_Args args_{};
  XLA_FFI_Rets rets_{};
  XLA_FFI_Attrs attrs_{};
};

}  // namespace jax_attn::ffi
