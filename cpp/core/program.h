// What a user's function is reduced to: straight-line code on scalars, with no names and no loops.
//
// It is an attribute of the custom call, an array of int32, so exported programs store it:
//
//   a Header, its Instructions, its Partials
//
// An instruction's value has that instruction's number, and its operands are earlier values. The
// CPU interprets it (cpu/interpreter.h), and the CUDA back end prints C++ (cuda/host/source.h).
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/operations.h"
#include "core/sequence.h"

namespace jax_attn {

enum class Opcode : int32_t {
  // The inputs. `distance` is query - key, which many of a thread's scores have in common.
  score,
  batch,
  head,
  query,
  key,
  distance,

  // The bits of the value stand in the place of the first operand.
  const_bool,
  const_s32,
  const_f32,

  // The first operand is the index, and the number of the capture stands in the second's place.
  load_bool,
  load_s32,
  load_f32,
  load_bf16,
  load_f16,

#define JAX_ATTN_OPCODE(name) name,
  JAX_ATTN_FOR_EACH_OPERATION(JAX_ATTN_OPCODE)
#undef JAX_ATTN_OPCODE
};

// Types are the letters b (bool), i (int32) and f (float32).
struct Operation {
  const char* name;
  char result;
  char operands[4] = {};  // up to three, and then a zero

  template <class T>
  static constexpr char kLetter = std::is_same_v<T, bool>  ? 'b'
                                  : std::is_same_v<T, int> ? 'i'
                                                           : 'f';

  template <class Result, class... Operands>
  static consteval Operation of(const char* name, Result (*)(Operands...)) {
    return {name, kLetter<Result>, {kLetter<Operands>...}};
  }
};

// By opcode. Python reads this from jax_attn._plan.
// clang-format off
inline constexpr Operation kOperations[] = {
    {"score", 'f'}, {"batch", 'i'}, {"head", 'i'}, {"query", 'i'}, {"key", 'i'}, {"distance", 'i'},
    {"const_bool", 'b'}, {"const_s32", 'i'}, {"const_f32", 'f'},
    {"load_bool", 'b', "i"}, {"load_s32", 'i', "i"}, {"load_f32", 'f', "i"},
    {"load_bf16", 'f', "i"}, {"load_f16", 'f', "i"},
#define JAX_ATTN_DESCRIBE(name) Operation::of(#name, op::name),
    JAX_ATTN_FOR_EACH_OPERATION(JAX_ATTN_DESCRIBE)
#undef JAX_ATTN_DESCRIBE
};
// clang-format on

// A set of inputs.
JAX_ATTN_INLINE constexpr uint32_t input_bit(Opcode input) { return 1u << int(input); }

JAX_ATTN_INLINE constexpr Opcode position_of(Side side) {
  return side == Side::kQueries ? Opcode::query : Opcode::key;
}

struct Instruction {
  Opcode opcode;
  int32_t operands[3];

  JAX_ATTN_INLINE const Operation& operation() const { return kOperations[int(opcode)]; }
  JAX_ATTN_INLINE bool is_input() const { return opcode <= Opcode::distance; }
  JAX_ATTN_INLINE bool is_constant() const { return !is_input() && opcode < Opcode::load_bool; }
  JAX_ATTN_INLINE bool is_load() const {
    return Opcode::load_bool <= opcode && opcode <= Opcode::load_f16;
  }
  JAX_ATTN_INLINE int bits() const { return operands[0]; }     // of a constant
  JAX_ATTN_INLINE int index() const { return operands[0]; }    // of a load
  JAX_ATTN_INLINE int capture() const { return operands[1]; }  // likewise
};

// A view of words that ffi/function_reader.h has checked.
class Program {
 public:
  static constexpr int kVersion = 1, kMaxInstructions = 512, kNone = -1;

  struct Header {
    int32_t version;
    int32_t instructions;
    int32_t partials;
    int32_t result;  // the logit, or whether the score is visible
    int32_t slope;   // d result / d score, or kNone where that is 1
  };

  // For the gradient of a capture: d result / d what one instruction loaded.
  struct Partial {
    int32_t load;
    int32_t derivative;
  };

  JAX_ATTN_INLINE explicit Program(const int32_t* words)
      : header(*reinterpret_cast<const Header*>(words)),
        instructions(reinterpret_cast<const Instruction*>(&header + 1)),
        partials(reinterpret_cast<const Partial*>(instructions + header.instructions)) {}

  JAX_ATTN_INLINE int words() const {
    return (sizeof header + header.instructions * sizeof(Instruction) +
            header.partials * sizeof(Partial)) /
           sizeof(int32_t);
  }

  // For each value, the inputs on which it depends.
  struct Dependencies {
    uint8_t of[kMaxInstructions];
  };

  JAX_ATTN_INLINE Dependencies dependencies() const {
    Dependencies found;
    for (int value = 0; value < header.instructions; ++value) {
      const Instruction& own = instructions[value];
      found.of[value] = own.is_input() ? input_bit(own.opcode) : 0;
      for (int i = 0; own.operation().operands[i]; ++i)
        found.of[value] |= found.of[own.operands[i]];
    }
    return found;
  }

  // What changes while a kernel holds a position of this side. Any other value is hoisted.
  JAX_ATTN_INLINE static constexpr uint32_t streamed_inputs(Side held) {
    return input_bit(Opcode::score) | input_bit(Opcode::distance) |
           input_bit(position_of(other(held)));
  }

  const Header& header;
  const Instruction* const instructions;
  const Partial* const partials;
};

}  // namespace jax_attn
