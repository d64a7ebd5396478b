// Split-KV for the serving kernels: into how many parts the keys of each request are cut.
//
// Workers claim tasks from a queue, so the work is balanced if the last tasks are short. But a part
// costs a merge. So a task is cut only where it is longer than an equal share of the work that is
// left when it starts (guided self-scheduling), and not at all where tasks are alike and fill whole
// waves of workers.
#pragma once

#include <cstdint>

#include "core/requests.h"

namespace jax_attn {

// What the host fixes.
struct ServingShape {
  // With `reproducible`, keys are summed in runs of so many at fixed positions, and the runs are
  // merged in their order. The bits are then the same whether or not the runs have a task each.
  static constexpr int kReproducibleRun = 1024;

  // A request alone is cut into parts for at most so many waves.
  static constexpr int kMaxWaves = 3;

  // A part reads a few times the bytes that its partial results take.
  static constexpr int kFewestPartKeys = 256, kFewestPartKeysOfARow = 4;

  int tile_rows;
  int tile_keys;
  int task_heads;         // neighbouring key heads, which divide all
  Interval request_rows;  // a request with fewer or more is left to another launch
  int workers;
  int partial_rows;  // that there is room for
};

// The work of one request. Costs are in steps: tiles of keys against a tile of rows.
struct Load {
  static constexpr float kTaskCost = 1.0f;

  int rows;
  int tasks;  // before any is cut
  int steps;  // of the longest
  float cost;
  int runs;  // under `reproducible`

  // Its tiles share their keys through L2, so it is bound by arithmetic. Any other is by memory.
  bool is_prefill;

  JAX_ATTN_INLINE static Load of(const Problem& problem, const Request& request,
                                 ServingShape shape) {
    const int rows = request.rows(problem), tiles = ceil_div(rows, shape.tile_rows);
    if (!shape.request_rows.contains(rows)) return {};
    const auto steps_of = [&](Interval own) {
      return aligned_tiles(request.keys_of(problem, own.intersect({0, rows})), shape.tile_keys)
          .size();
    };
    const int first = steps_of({0, shape.tile_rows}),
              last = steps_of({rows - shape.tile_rows, rows});
    const int tasks = tiles * (problem.key_heads / shape.task_heads), steps = greater(first, last);
    const int runs =
        aligned_tiles(request.keys_of(problem, {0, rows}), shape.kReproducibleRun).size();
    return {rows,  tasks,
            steps, tasks * (0.5f * (first + last) + kTaskCost),
            runs,  tiles > 1 && steps > 0};
  }

  // Until all is done, if it has the workers to itself.
  JAX_ATTN_INLINE float span(int parts, int workers) const {
    return ceil_div(tasks * parts, workers) * (ceil_div(steps, parts) + kTaskCost);
  }
};

class RequestSplit {
 public:
  // `all` stands for the whole call: its tasks that have keys, their longest and their cost.
  JAX_ATTN_INLINE RequestSplit(const Problem& problem, ServingShape shape, Load all)
      : problem_(problem), shape_(shape) {
    const int parts = greater(shape.workers / greater(all.tasks, 1), 1);
    const float cost = all.cost + all.tasks * (parts - 1) * Load::kTaskCost;
    if (all.span(parts, shape.workers) <= kTolerance * cost / shape.workers) even_parts_ = parts;
  }

  // `cost_left` is that of this request and all that start after it.
  JAX_ATTN_INLINE int parts_of(Load load, float cost_left) const {
    const int fewest_keys =
        greater(lesser(load.rows, shape_.tile_rows) * shape_.kFewestPartKeysOfARow,
                int{shape_.kFewestPartKeys});
    const int most = greater(load.steps * shape_.tile_keys / fewest_keys, 1);
    int parts =
        even_parts_ ? lesser(even_parts_, most) : guided(load, cost_left / shape_.workers, most);
    if (problem_.reproducible && parts > 1) parts = load.runs;
    return double(parts) * load.rows * problem_.key_heads <= shape_.partial_rows ? parts : 1;
  }

  // Narrows a whole task's keys to one of its parts.
  JAX_ATTN_INLINE static Interval keys_of_part(const Problem& problem, const ServingTask& task,
                                               int tile_keys, int part) {
    const Request& request = task.request;
    const Interval all =
        problem.reproducible ? request.keys_of(problem, {0, request.rows(problem)}) : task.keys;
    const int unit = problem.reproducible ? ServingShape::kReproducibleRun : tile_keys;
    const Interval units = aligned_tiles(all, unit);
    const int each = ceil_div(units.size(), task.parts);
    const Interval own =
        Interval::of_size((units.begin + part * each) * unit, each * unit).intersect(task.keys);
    return own.empty() ? Interval{} : own;
  }

 private:
  static constexpr float kTolerance = 1.15f;  // of a span, over an equal share

  JAX_ATTN_INLINE int guided(Load load, float share, int most) const {
    if (load.tasks == 0) return 1;
    const int workers = shape_.workers;
    const int wanted = clamp(int(lesser<float>(load.steps / share, workers) + 0.9f), 1, most);
    if (int64_t{load.tasks} * wanted <= workers) return wanted;

    // It fills the device by itself, so what counts is how full its last wave is.
    int best = 1;
    for (int waves = 1; waves <= ServingShape::kMaxWaves; ++waves) {
      const int parts = clamp(waves * workers / load.tasks, 1, most);
      if (kTolerance * greater(load.span(parts, workers), share) < load.span(best, workers))
        best = parts;
    }
    return best;
  }

  const Problem& problem_;
  const ServingShape shape_;
  int even_parts_ = 0;  // of every request, if that fills the workers evenly
};

}  // namespace jax_attn
