// The CPU back end: chooses an instruction set, and spreads a call over threads.
#pragma once

#include <string>
#include <vector>

#include "core/buffers.h"
#include "core/problem.h"
#include "cpu/parallel.h"

namespace jax_attn::cpu {

void forward(const Problem& problem, const ForwardBuffers& buffers, const ThreadPool& pool);
void backward(const Problem& problem, const BackwardBuffers& buffers, const ThreadPool& pool);
void tangent(const Problem& problem, const TangentBuffers& buffers, const ThreadPool& pool);

// Those that this processor has, the best first. The best is in use unless a test picks another.
std::vector<std::string> instruction_sets();
void use_instruction_set(const std::string& name);

}  // namespace jax_attn::cpu
