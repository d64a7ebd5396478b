// The benchmark's own target. No public function binds it, so no stored program has it.
//
//   first f32 (numbers) -> last f32 (numbers), cycles u32 (most blocks)
//
//   attributes  optional_operands u32, form i32, steps i32
#pragma once

#include "cuda/host/probe.h"
#include "ffi/reader.h"

namespace jax_attn::ffi {

inline void cuda_exp2_probe(const Call& call, cuda::StreamHandle stream, int ordinal) {
  using probes::Exp2Probe;
  Reader reader(call);
  const Exp2Probe probe{
      .form = static_cast<probes::Exp2Form>(reader.attribute<int32_t>("form")),
      .steps = reader.attribute<int32_t>("steps"),
      .first = reader.operand("first").data<float>(DataType::F32, {Exp2Probe::kNumbers}),
      .last = reader.result("last").data<float>(DataType::F32, {Exp2Probe::kNumbers}),
      .cycles = reader.result("cycles").data<uint32_t>(DataType::U32, {Exp2Probe::kMaxBlocks})};
  reader.finish();
  cuda::run_probe(probe, {stream, ordinal});
}

}  // namespace jax_attn::ffi
