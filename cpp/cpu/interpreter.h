// Runs a user's function (core/program.h) on a strip of scores, with a position in each lane.
//
// An instruction is one loop over the lanes, which the compiler vectorises. What depends only on
// the lanes' own positions is worked out once, and the rest for each streamed position.
#pragma once

#include "core/function.h"
#include "core/program.h"
#include "cpu/matrix.h"

namespace jax_attn::cpu {
namespace {

class Interpreter {
 public:
  struct Lane {
    int head;
    int position;
  };

  // For the sequence that begins at `first_query` of its entry. `lane_at(index)` gives a Lane.
  template <class LaneAt>
  Interpreter(const Function& function, int entry, int first_query, Side held, int lanes,
              LaneAt lane_at)
      : function_(function),
        program_(function.program),
        dependencies_(program_.dependencies()),
        origin_(*function.origin(entry, first_query)),
        entry_(entry),
        held_(held),
        lanes_(lanes),
        values_(program_.header.instructions, kStripSize) {
    for (int i = 0; i < lanes; ++i) {
      const Lane own = lane_at(i);
      heads_[i] = op::add_s32(origin_.head, own.head);
      positions_[i] = op::add_s32(origin_of(held), own.position);
    }
    run_where([&](uint32_t inputs) { return !(inputs & Program::streamed_inputs(held_)); });
  }

  // `scores` times `factor` are the function's input. A mask function has none.
  void run(int streamed_position, const float* scores = nullptr, float factor = 1.0f) {
    streamed_ = op::add_s32(origin_of(other(held_)), streamed_position);
    scores_ = scores, factor_ = factor;
    run_where([&](uint32_t inputs) { return inputs & Program::streamed_inputs(held_); });
  }

  const Program& program() const { return program_; }

  template <class T>
  JAX_ATTN_INLINE T get(int value, int lane) const {
    return from_word<T>(values_.at(value, 0)[lane]);
  }

  template <class T>
  JAX_ATTN_INLINE T result(int lane) const {
    return get<T>(program_.header.result, lane);
  }

  // score -> function(score * factor), for scores that have the streamed positions for rows.
  void apply(View scores, Interval streamed, float factor) {
    for (int row = 0; row < streamed.size(); ++row) {
      float* const own = scores.at(row, 0);
      run(streamed.begin + row, own, factor);
      for (int lane = 0; lane < lanes_; ++lane) own[lane] = result<float>(lane);
    }
  }

 private:
  // Values of every type are kept as the bits of floats.
  template <class T>
  JAX_ATTN_INLINE static T from_word(float word) {
    if constexpr (std::is_same_v<T, float>) return word;
    return T(int(bits_of(word)));
  }

  JAX_ATTN_INLINE static float as_word(float value) { return value; }
  JAX_ATTN_INLINE static float as_word(int value) { return float_from(value); }

  int origin_of(Side side) const { return side == Side::kQueries ? origin_.query : origin_.key; }

  template <class Wanted>
  JAX_ATTN_INLINE void run_where(Wanted wanted) {
    const uint32_t same_in_all = input_bit(Opcode::batch) | input_bit(position_of(other(held_)));
    for (int value = 0; value < program_.header.instructions; ++value) {
      const uint32_t inputs = dependencies_.of[value];
      if (!wanted(inputs)) continue;
      float* const target = values_.at(value, 0);
      const int computed = inputs & ~same_in_all ? lanes_ : 1;
      execute(program_.instructions[value], target, computed);
      for (int lane = computed; lane < lanes_; ++lane) target[lane] = target[0];
    }
  }

  void execute(const Instruction& instruction, float* __restrict target, int lanes) const {
    const auto fill = [&](auto of_lane) {
      for (int lane = 0; lane < lanes; ++lane) target[lane] = as_word(of_lane(lane));
    };
    const auto position = [&](Side side, int lane) {
      return side == held_ ? positions_[lane] : streamed_;
    };
    const auto load = [&]<class Stored>(Stored, auto convert) {
      const Capture& capture = function_.captures[instruction.capture()];
      const Stored* const data = static_cast<const Stored*>(capture.data);
      fill([&](int i) {
        return convert(data[capture.offset(entry_, get<int>(instruction.index(), i))]);
      });
    };
    const auto as_float = [](auto stored) { return widen(stored); };

    switch (instruction.opcode) {
      case Opcode::score:
        return fill([&](int i) { return scores_ ? scores_[i] * factor_ : 0.0f; });
      case Opcode::batch:
        return fill([&](int) { return origin_.batch; });
      case Opcode::head:
        return fill([&](int i) { return heads_[i]; });
      case Opcode::query:
        return fill([&](int i) { return position(Side::kQueries, i); });
      case Opcode::key:
        return fill([&](int i) { return position(Side::kKeys, i); });
      case Opcode::distance:
        return fill([&](int i) {
          return op::sub_s32(position(Side::kQueries, i), position(Side::kKeys, i));
        });
      case Opcode::const_bool:
      case Opcode::const_s32:
      case Opcode::const_f32:
        return fill([&](int) { return instruction.bits(); });
      case Opcode::load_bool:
        return load(uint8_t{}, [](uint8_t stored) { return stored != 0; });
      case Opcode::load_s32:
        return load(int32_t{}, [](int32_t stored) { return stored; });
      case Opcode::load_f32:
        return load(float{}, as_float);
      case Opcode::load_bf16:
        return load(BFloat16{}, as_float);
      case Opcode::load_f16:
        return load(Float16{}, as_float);
#define JAX_ATTN_CASE(name) \
  case Opcode::name:        \
    return compute<op::name>(op::name, instruction.operands, target, lanes);
        JAX_ATTN_FOR_EACH_OPERATION(JAX_ATTN_CASE)
#undef JAX_ATTN_CASE
    }
  }

  template <auto kOperation, class Result, class A, class... More>
  JAX_ATTN_INLINE void compute(Result (*)(A, More...), const int32_t* operands,
                               float* __restrict target, int lanes) const {
    const auto on = [&](const float* a, auto... more) {
      for (int i = 0; i < lanes; ++i)
        target[i] = as_word(kOperation(from_word<A>(a[i]), from_word<More>(more[i])...));
    };
    const auto operand = [&](int i) { return values_.at(operands[i], 0); };
    if constexpr (sizeof...(More) == 0) on(operand(0));
    if constexpr (sizeof...(More) == 1) on(operand(0), operand(1));
    if constexpr (sizeof...(More) == 2) on(operand(0), operand(1), operand(2));
  }

  const Function& function_;
  const Program program_;
  const Program::Dependencies dependencies_;
  const ScoreIndex origin_;
  const int entry_;
  const Side held_;
  const int lanes_;

  Matrix values_;  // a row for each
  int heads_[kStripSize];
  int positions_[kStripSize];
  int streamed_ = 0;
  const float* scores_ = nullptr;
  float factor_ = 1.0f;
};

// With neighbouring positions of one head for lanes.
Interpreter strip_interpreter(const Function& function, const Sequence& sequence, int head,
                              Side side, Interval strip) {
  return {function,
          sequence.batch,
          sequence.queries.begin,
          side,
          strip.size(),
          [&](int lane) { return Interpreter::Lane{head, strip.begin + lane}; }};
}

}  // namespace
}  // namespace jax_attn::cpu
