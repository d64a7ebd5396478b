// Checks a user's function as a call has it: its program (core/program.h) and its captures.
#pragma once

#include <span>

#include "core/function.h"
#include "core/program.h"
#include "ffi/reader.h"

namespace jax_attn::ffi {

// Afterwards nothing in it is out of range, and every operand has the type that it should.
inline Program checked_program(std::span<const int32_t> words, char result_type, int captures) {
  const auto require = [](bool holds) {
    if (!holds) reject("a function's program is malformed");
  };
  require(words.size_bytes() >= sizeof(Program::Header));
  const auto& header = *reinterpret_cast<const Program::Header*>(words.data());
  if (header.version != Program::kVersion)
    reject("a function's program is newer; upgrade jax_attn");
  constexpr Interval kCounts{0, Program::kMaxInstructions + 1};
  require(kCounts.contains(header.instructions) && kCounts.contains(header.partials));
  const Program program(words.data());
  require(program.words() == std::ssize(words));

  const auto require_value = [&](int value, int limit, char type) {
    require(0 <= value && value < limit && program.instructions[value].operation().result == type);
  };
  for (int value = 0; value < header.instructions; ++value) {
    const Instruction& own = program.instructions[value];
    if (uint32_t(own.opcode) >= std::size(kOperations))
      reject("a function has an operation that this version does not know; upgrade jax_attn");
    for (int i = 0; own.operation().operands[i]; ++i)
      require_value(own.operands[i], value, own.operation().operands[i]);
    if (own.is_load()) require(Interval{0, captures}.contains(own.capture()));
  }
  require_value(header.result, header.instructions, result_type);
  if (header.slope != Program::kNone) require_value(header.slope, header.instructions, 'f');
  for (int i = 0; i < header.partials; ++i) {
    const auto [load, derivative] = program.partials[i];
    require_value(load, header.instructions, 'f');
    require_value(derivative, header.instructions, 'f');
    require(program.instructions[load].is_load());
  }
  return program;
}

inline DataType type_loaded_by(Opcode load) {
  constexpr DataType kTypes[] = {DataType::PRED, DataType::S32, DataType::F32, DataType::BF16,
                                 DataType::F16};
  return kTypes[int(load) - int(Opcode::load_bool)];
}

// `origins` is (batch, 1 or queries, 4), and each capture (copies, elements).
inline Function checked_function(std::span<const int32_t> words, char result_type,
                                 const NamedBuffer& origins, std::span<const NamedBuffer> captures,
                                 const Problem& problem) {
  const Program program = checked_program(words, result_type, captures.size());
  const int per_entry = origins.sizes<3>()[1] == 1 ? 1 : problem.queries;
  Function function{words.data(),
                    origins.data<ScoreIndex>(DataType::S32, {problem.batch, per_entry, 4}),
                    per_entry,
                    {}};
  for (int value = 0; value < program.header.instructions; ++value) {
    const Instruction& own = program.instructions[value];
    if (!own.is_load()) continue;
    const NamedBuffer& buffer = captures[own.capture()];
    const auto [copies, elements] = buffer.sizes<2>();
    if (problem.batch % copies != 0) buffer.reject_shape("a first size that divides the batch");
    function.captures[own.capture()] = {buffer.data(type_loaded_by(own.opcode)), elements - 1u,
                                        Divisor::of(problem.batch / copies)};
  }
  return function;
}

}  // namespace jax_attn::ffi
