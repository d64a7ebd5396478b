// How each worker of a decoding kernel finds its share of core/key_split.h.
#pragma once

#include "core/key_split.h"

#include <cstdint>

namespace jax_attn::gpu {

// The jobs are divided into so many runs, whose costs as many threads add up at once.
inline constexpr int kRuns = 32;

// Calls `visit(part)` for each of the worker's. Every block adds up all costs, which takes less
// time than a kernel that did it once for all. `Params` has the problem, the split, the number of
// workers and the run size.
template <class Lanes, class Params, class Visit>
JAX_ATTN_DEVICE void for_each_part(const Params& params, int64_t (&run_costs)[kRuns], int worker,
                                   Visit visit) {
  const Jobs& jobs = params.split.jobs;
  if (const int run = Lanes::thread(); run < kRuns) {
    const Interval own = Interval::of_size(run * params.run_size, params.run_size);
    run_costs[run] = KeySplit::cost_of(params.problem, jobs, own.intersect({0, jobs.count}));
  }
  Lanes::sync_block();
  const int runs = lesser(jobs.count, int{kRuns});
  int64_t total_cost = 0;
  for (int run = 0; run < runs; ++run) total_cost += run_costs[run];
  const KeySplit split(total_cost, params.workers);

  JobCursor from;
  int64_t end = 0;
  for (int run = 0; run < runs; ++run) {
    end += run_costs[run];
    if (end <= split.start_of(worker)) from = {(run + 1) * params.run_size, end};
  }
  split.for_each_part(params.problem, jobs, worker, from, visit);
}

}  // namespace jax_attn::gpu
