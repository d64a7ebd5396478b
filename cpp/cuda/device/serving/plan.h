// The planning kernel: one block that cuts the requests into tasks, and counts them.
#pragma once

#include "cuda/device/ptx/memory.h"
#include "cuda/device/serving/config.h"
#include "cuda/device/warp/lanes.h"

namespace jax_attn::serving {

// Running sums over all threads of the block, and over the rounds of a loop.
template <class T, int kCount>
class RunningSums {
 public:
  using Slots = T[kCount][kPassWarps];

  // Replaces each value by its sum with all before it.
  JAX_ATTN_DEVICE void add(T (&values)[kCount], Slots& slots) {
    const int lane = warp::lane(), own_warp = warp::index();
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
#pragma unroll
      for (int distance = 1; distance < warp::kThreads; distance *= 2) {
        const T earlier = ptx::shuffle(values[i], greater(lane - distance, 0));
        if (lane >= distance) values[i] += earlier;
      }
      if (lane == warp::kThreads - 1) slots[i][own_warp] = values[i];
    }
    ptx::sync_block();
#pragma unroll
    for (int i = 0; i < kCount * kPassWarps; ++i) {
      const int which = i / kPassWarps, other = i % kPassWarps;
      if (other == own_warp) values[which] += totals[which];
      totals[which] += slots[which][other];
    }
  }

  T totals[kCount] = {};
};

struct PlanStorage {
  float of_call[4][kPassWarps];
  RunningSums<float, 2>::Slots costs;
  RunningSums<int, 1>::Slots partial_rows;
  RunningSums<int, PlanTables::kLists>::Slots counts;
};

class Planner {
 public:
  JAX_ATTN_DEVICE Planner(const Params& params, PlanStorage& shared)
      : params_(params), tables_(params.tables), shared_(shared) {}

  JAX_ATTN_DEVICE void run() {
    const Load all = survey();
    const RequestSplit split(params_.problem, params_.shape, all);
    for (int first = 0; first < tables_.requests; first += kPassThreads)
      cut(split, first + ptx::thread_index(), all);
    if (ptx::thread_index() != 0) return;
    *tables_.totals = {{counts_.totals[0], counts_.totals[1], counts_.totals[2]},
                       int(params_.shape.workers * prefill_cost_ / greater(all.cost, 1.0f) + 0.5f)};
  }

 private:
  JAX_ATTN_DEVICE Load load_at(int position) const {
    if (position >= tables_.requests) return {};
    return Load::of(params_.problem, Request::at(params_.problem, tables_.requests - 1 - position),
                    params_.shape);
  }

  JAX_ATTN_DEVICE Load survey() {
    float tasks = 0.0f, steps = 0.0f, cost = 0.0f;
    for (int position = ptx::thread_index(); position < tables_.requests;
         position += kPassThreads) {
      const Load load = load_at(position);
      tasks += load.steps > 0 ? load.tasks : 0;
      steps = greater<float>(steps, load.steps);
      cost += load.cost;
      prefill_cost_ += load.is_prefill ? load.cost : 0.0f;
    }
    const auto sum = [](float a, float b) { return a + b; };
    prefill_cost_ = warp::over_block(prefill_cost_, shared_.of_call[0], sum);
    return {0, int(warp::over_block(tasks, shared_.of_call[1], sum)),
            int(warp::over_block(steps, shared_.of_call[2],
                                 [](float a, float b) { return greater(a, b); })),
            warp::over_block(cost, shared_.of_call[3], sum)};
  }

  // As the list runs backwards, a running sum is the work that is left when a request starts.
  // Prefill is to end first, since a part of a decoding task costs less.
  JAX_ATTN_DEVICE void cut(const RequestSplit& split, int position, Load all) {
    const Load load = load_at(position);
    float costs[] = {load.is_prefill ? load.cost : 0.0f, load.is_prefill ? 0.0f : load.cost};
    costs_.add(costs, shared_.costs);
    int parts =
        split.parts_of(load, load.is_prefill ? costs[0] + all.cost - prefill_cost_ : costs[1]);

    const int rows = load.rows * params_.problem.key_heads,
              own_partials = parts > 1 ? rows * parts : 0;
    int partials[] = {own_partials};
    partial_rows_.add(partials, shared_.partial_rows);
    partial_rows_.totals[0] = lesser(partial_rows_.totals[0], params_.shape.partial_rows);
    if (partials[0] > params_.shape.partial_rows) parts = 1;

    const int tasks = load.tasks * parts;
    int counts[] = {load.is_prefill ? tasks : 0, load.is_prefill ? 0 : tasks, parts > 1 ? rows : 0};
    counts_.add(counts, shared_.counts);
    if (position >= tables_.requests) return;
    tables_.cuts[position] = {parts, partials[0] - own_partials};
#pragma unroll
    for (int list = 0; list < PlanTables::kLists; ++list)
      tables_.counts_of(list)[position] = counts[list];
  }

  const Params& params_;
  const PlanTables& tables_;
  PlanStorage& shared_;
  float prefill_cost_ = 0.0f;
  RunningSums<float, 2> costs_;
  RunningSums<int, 1> partial_rows_;
  RunningSums<int, PlanTables::kLists> counts_;
};

JAX_ATTN_DEVICE void run_kernel(MakePlan, const Params& params) {
  ptx::let_next_kernel_start();
  Planner(params, ptx::shared_storage<PlanStorage>()).run();
}

}  // namespace jax_attn::serving
