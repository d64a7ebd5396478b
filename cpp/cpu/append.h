// Writes new tokens to their pages.
#pragma once

#include "core/append.h"

namespace jax_attn::cpu {

void append(const AppendCall& call);

}  // namespace jax_attn::cpu
