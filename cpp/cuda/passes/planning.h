// Makes a launch's list of work: its schedule on the host, and what depends on data on the device.
#pragma once

#include <cstdint>

#include "core/problem.h"
#include "cuda/launch_context.h"
#include "gpu/work_list.h"

namespace jax_attn::cuda {

struct WorkRequest {
  gpu::TileShape shape;
  int64_t token_bytes;  // that are streamed for one position of one head
  int heads_per_item = 1;
  gpu::Anchor anchor = gpu::Anchor::kBand;
  int blocks_per_item = 1;
};

// Takes the tables from the workspace, and enqueues the kernels that fill them.
gpu::WorkList plan_work(const Problem& problem, WorkRequest request, LaunchContext& context);

}  // namespace jax_attn::cuda
