// Takes a call's attributes, operands and results, and checks their types and shapes.
#pragma once

#include <algorithm>
#include <array>
#include <initializer_list>
#include <optional>
#include <string>
#include <vector>

#include "ffi/call.h"

namespace jax_attn::ffi {

using xla_ffi::AnyBuffer;
using xla_ffi::DataType;

[[noreturn]] inline void reject(const std::string& message) {
  throw std::invalid_argument(message);
}

template <class Sizes>
std::string describe(const Sizes& sizes) {
  std::string text;
  for (const int64_t size : sizes) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "(" + text + ")";
}

class NamedBuffer {
 public:
  NamedBuffer(AnyBuffer buffer, const char* name) : buffer_(buffer), name_(name) {}

  DataType type() const { return buffer_.element_type(); }

  size_t rank() const { return buffer_.dimensions().size(); }

  std::vector<int64_t> shape() const {
    return {buffer_.dimensions().begin(), buffer_.dimensions().end()};
  }

  ElementType element_type() const {
    if (type() == DataType::F32) return ElementType::kFloat32;
    if (type() == DataType::BF16) return ElementType::kBFloat16;
    if (type() == DataType::F16) return ElementType::kFloat16;
    reject(std::string(name_) + " must be float32, bfloat16 or float16");
  }

  template <size_t kRank>
  std::array<int, kRank> sizes() const {
    const auto all = buffer_.dimensions();
    const auto in_range = [](int64_t size) { return 0 < size && size <= kMaxPosition; };
    if (all.size() != kRank || !std::all_of(all.begin(), all.end(), in_range)) {
      reject_shape(std::to_string(kRank) + " sizes from 1 to " + std::to_string(kMaxPosition));
    }
    std::array<int, kRank> sizes;
    std::copy(all.begin(), all.end(), sizes.begin());
    return sizes;
  }

  template <class T = void>
  T* data(DataType expected_type) const {
    if (type() != expected_type) reject(std::string(name_) + " has the wrong element type");
    return static_cast<T*>(buffer_.untyped_data());
  }

  template <class T = void>
  T* data(DataType expected_type, const std::vector<int64_t>& shape) const {
    T* const first = data<T>(expected_type);
    const auto all = buffer_.dimensions();
    if (!std::equal(all.begin(), all.end(), shape.begin(), shape.end())) {
      reject_shape(describe(shape));
    }
    return first;
  }

  [[noreturn]] void reject_shape(const std::string& expected) const {
    reject(std::string(name_) + " has shape " + describe(buffer_.dimensions()) + ", expected " +
           expected);
  }

 private:
  AnyBuffer buffer_;
  const char* name_;
};

class Reader {
 public:
  explicit Reader(const Call& call) : call_(call) {
    unread_operands_ = operand_bits_ = attribute<uint32_t>("optional_operands");
    unread_results_ = attribute<uint32_t>("optional_results", 0);
  }

  template <class T>
  T attribute(const char* name, std::optional<T> if_absent = std::nullopt) {
    if (if_absent && !call_.attributes.contains(name)) return *if_absent;
    const auto value = call_.attributes.get<T>(name);
    if (value.has_error()) {
      reject(std::string("the attribute ") + name + " is missing or has the wrong type");
    }
    ++attributes_read_;
    return *value;
  }

  NamedBuffer operand(const char* name) { return operand_at(operands_read_, name); }

  // Out of order. Each may be read once.
  NamedBuffer operand_at(size_t index, const char* name) {
    const auto buffer = call_.operands.get<AnyBuffer>(index);
    if (buffer.has_error()) reject(std::string("the operand ") + name + " is missing");
    ++operands_read_;
    return {*buffer, name};
  }

  NamedBuffer result(const char* name) {
    auto buffer = call_.results.get<AnyBuffer>(results_read_++);
    if (buffer.has_error()) reject(std::string("the result ") + name + " is missing");
    return {**buffer, name};
  }

  // By their bits in `optional_operands` and `optional_results`. Each may be asked once.
  bool has_operand(uint32_t bit) { return take(unread_operands_, bit); }
  bool has_result(uint32_t bit) { return take(unread_results_, bit); }

  int optional_operands_before(uint32_t bit) const { return count_ones(operand_bits_ & (bit - 1)); }

  int optional_operands() const { return count_ones(operand_bits_); }

  // Returns the number of results read.
  size_t finish() const {
    if (unread_operands_ != 0 || unread_results_ != 0 || operands_read_ != call_.operands.size() ||
        attributes_read_ != call_.attributes.size()) {
      reject("the call has parts that this version does not know; upgrade jax_attn");
    }
    return results_read_;
  }

 private:
  static bool take(uint32_t& bits, uint32_t bit) {
    const bool present = bits & bit;
    bits &= ~bit;
    return present;
  }

  const Call& call_;
  uint32_t operand_bits_;
  uint32_t unread_operands_;
  uint32_t unread_results_;
  size_t attributes_read_ = 0;
  size_t operands_read_ = 0;
  size_t results_read_ = 0;
};

}  // namespace jax_attn::ffi
