#include "cpu/dispatch.h"

#include <algorithm>
#include <atomic>
#include <deque>
#include <stdexcept>

#include "core/bias_gradient.h"
#include "core/key_sample.h"
#include "core/schedule.h"
#include "core/selection.h"
#include "cpu/kernels.h"

namespace jax_attn::cpu {
namespace {

constexpr int64_t kTasksPerThread = 2;  // fewer would leave threads idle at the end

std::vector<const Kernels*> usable_kernels() {
  std::vector<const Kernels*> usable;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl")) {
      usable.push_back(&avx512_kernels);
    }
    usable.push_back(&avx2_kernels);
  }
#endif
#if defined(__aarch64__)
  usable.push_back(&neon_kernels);
#else
  usable.push_back(&baseline_kernels);
#endif
  return usable;
}

std::atomic<const Kernels*>& kernels_in_use() {
  static std::atomic<const Kernels*> kernels = usable_kernels().front();
  return kernels;
}

// dQ of one key head's group. Each part sums on its own, and the last to finish adds the parts in
// their order, so the result does not depend on which thread ran what.
class QueryGradientParts {
 public:
  explicit QueryGradientParts(int parts) : parts_(parts), unfinished_(parts) {}

  float* start(int part, int64_t floats) {
    parts_[part].resize(floats);
    return parts_[part].data();
  }

  // The total, if this was the last part; otherwise nothing.
  std::vector<float> finish_one() {
    if (--unfinished_ > 0) return {};
    std::vector<float> total = std::move(parts_.front());
    for (size_t part = 1; part < parts_.size(); ++part) {
      for (size_t i = 0; i < total.size(); ++i) total[i] += parts_[part][i];
    }
    parts_.clear();
    return total;
  }

 private:
  std::vector<std::vector<float>> parts_;
  std::atomic<int> unfinished_;
};

// A SegmentIndex with its storage.
class IndexedSegments {
 public:
  IndexedSegments(const Problem& problem, Side side) : index_{side} {
    for (int level = 0; problem.query_segments && level < SegmentIndex::kLevels; ++level) {
      const int size = SegmentIndex::kBlockSizes[level];
      for (int batch = 0; batch < problem.batch; ++batch) {
        const int32_t* const ids = problem.segments(problem.sequence(batch), side);
        for (int block = 0; block < index_.blocks(problem, level); ++block) {
          const Interval own =
              Interval::of_size(block * size, size).intersect({0, problem.length(side)});
          levels_[level].push_back(SegmentSummary::over(ids, own));
        }
      }
      index_.levels[level] = levels_[level].data();
    }
  }

  const SegmentIndex& index() const { return index_; }

 private:
  SegmentIndex index_;
  std::vector<SegmentSummary> levels_[SegmentIndex::kLevels];
};

// A Selection with its storage.
class PackedLists {
 public:
  PackedLists(const Problem& problem, const ThreadPool& pool)
      : keys_(int64_t{problem.batch} * problem.keys),
        lengths_(problem.batch),
        problem_(Selection{keys_.data(), lengths_.data()}.in(problem)) {
    parallel_for(pool, problem.batch, [&](int64_t list) {
      const int32_t* const given = problem.pages.table + list * problem.keys;
      int32_t* const packed = keys_.data() + list * problem.keys;
      lengths_[list] = std::copy_if(given, given + problem.keys, packed,
                                    [&](int32_t id) { return Selection::exists(problem, id); }) -
                       packed;
    });
  }

  const Problem& problem() const { return problem_; }

 private:
  std::vector<int32_t> keys_;
  std::vector<int32_t> lengths_;
  Problem problem_;
};

// Calls `body(tile, head)` for every tile of queries, those that see most first.
template <class Body>
void for_each_query_tile(const Problem& problem, const ThreadPool& pool, Body body) {
  const TileSlots slots{problem, Side::kQueries, kHeldTile};
  const Schedule entry = Schedule::make(1, problem.query_heads, slots.count(), problem.group_size(),
                                        last_rows_see_more(problem.static_visibility(), true));
  parallel_for(pool, int64_t{problem.batch} * entry.size(), [&](int64_t index) {
    const WorkItem work = entry[index % entry.size()];
    const HeldTile tile = slots.tile_in(index / entry.size(), work.tile);
    if (tile.exists(Side::kQueries)) body(tile, work.head);
  });
}

// Fills the jobs' lists, and returns their storage.
std::vector<int> list_tiles(const Problem& problem, Jobs& jobs, const ThreadPool& pool) {
  if (!problem.has_pattern()) return {};
  std::vector<int> storage(jobs.count * (int64_t{jobs.list_size} + 1));
  jobs.tile_counts = storage.data();
  jobs.tile_lists = storage.data() + jobs.count;
  parallel_for(pool, jobs.count, [&](int64_t index) {
    const Job job = jobs.in_band(problem, index);
    for (int tile = job.tiles_in_band().begin; tile < job.tiles_in_band().end; ++tile) {
      if (shows_anything(problem, job, tile)) jobs.list_of(index)[jobs.tile_counts[index]++] = tile;
    }
  });
  return storage;
}

void decode(const Kernels& kernels, const Problem& problem, const ForwardBuffers& buffers,
            const ThreadPool& pool) {
  constexpr int64_t kMinHeadTiles = 64;  // less is done before another thread has woken up
  SplitJobs split{Jobs::of(problem, kStripSize), problem.key_heads, nullptr};
  const Jobs& jobs = split.jobs;
  const std::vector<int> lists = list_tiles(problem, split.jobs, pool);
  const int64_t total_cost = KeySplit::cost_of(problem, jobs, {0, jobs.count});
  const int workers = clamp<int64_t>(total_cost * problem.key_heads / kMinHeadTiles, 1,
                                     kTasksPerThread * greater(pool.threads, 1));

  std::vector<Interval> workers_of_jobs(jobs.count);
  std::vector<float> outs(workers > 1 ? split.partial_rows(workers) * problem.value_head_size : 0);
  std::vector<LogSum> log_sums(split.partial_rows(workers));
  split.workers = workers_of_jobs.data();
  const DecodingCall call{problem, buffers, split, {outs.data(), log_sums.data()}};
  parallel_for(pool, workers, [&](int64_t worker) {
    KeySplit(total_cost, workers)
        .for_each_part(problem, jobs, worker, {}, [&](const JobPart& part) {
          if (worker == part.workers.begin) workers_of_jobs[part.job_index] = part.workers;
          kernels.decode(call, part);
        });
  });
  for (int job = 0; job < jobs.count; ++job) {
    if (workers_of_jobs[job].size() > 1) kernels.merge(call, job);
  }
}

// The longest tasks go first.
void serve(const Kernels& kernels, const Problem& problem, const ForwardBuffers& buffers,
           const ThreadPool& pool) {
  std::vector<ServingTask> tasks;
  for (int index = 0; index < Request::count(problem); ++index) {
    const Request request = Request::at(problem, index);
    for (int tile = 0; tile < ceil_div(request.rows(problem), kHeldTile); ++tile) {
      for (int head = 0; head < problem.key_heads; ++head)
        tasks.push_back(ServingTask::whole(problem, request, head, tile, kHeldTile));
    }
  }
  std::ranges::stable_sort(tasks, std::greater(), [](const ServingTask& task) {
    return int64_t{task.keys.size()} * task.rows.size();
  });
  parallel_for(pool, tasks.size(),
               [&](int64_t index) { kernels.serve(problem, buffers, tasks[index]); });
}

// A sequence is split in proportion to its share of all keys.
int count_parts(const Problem& problem, const Sequence& sequence, int threads) {
  const int64_t all_keys = int64_t{problem.batch} * problem.keys * problem.key_heads;
  const int keys = sequence.keys.size();
  return greater<int64_t>(lesser<int64_t>(ceil_div(kTasksPerThread * threads * keys, all_keys),
                                          ceil_div(keys, kHeldTile)),
                          1);
}

void compute_gradients(const Kernels& kernels, const BackwardCall& call, const ThreadPool& pool) {
  const Problem& problem = call.problem;
  std::deque<QueryGradientParts> gradients;
  std::vector<std::pair<BackwardTask, QueryGradientParts*>> tasks;
  for (int batch = 0; batch < problem.batch; ++batch) {
    for (int index = 0; index < problem.sequences_per_entry(); ++index) {
      const Sequence sequence = problem.sequence(batch, index);
      const int parts = count_parts(problem, sequence, pool.threads);
      for (int head = 0; head < problem.key_heads; ++head) {
        QueryGradientParts& gradient = gradients.emplace_back(parts);
        for (int part = 0; part < parts; ++part)
          tasks.push_back({{sequence, head, part, parts}, &gradient});
      }
    }
  }
  parallel_for(pool, tasks.size(), [&](int64_t index) {
    const auto& [task, gradient] = tasks[index];
    kernels.backward(call, task,
                     gradient->start(task.part, query_gradient_floats(problem, task.sequence)));
    std::vector<float> total = gradient->finish_one();
    if (!total.empty()) kernels.store_query_gradient(call, task, total.data());
  });
}

// All tasks add to the same arrays, and only a single thread does that in a fixed order.
void sum_capture_gradients(const Kernels& kernels, const BackwardCall& call,
                           const ThreadPool& pool) {
  const Problem& problem = call.problem;
  for (int i = 0; i < Function::kMaxCaptures; ++i) {
    if (float* const gradient = call.buffers.d_captures[i])
      std::fill_n(gradient, problem.score_function.captures[i].elements(problem.batch), 0.0f);
  }
  const TileSlots slots{problem, Side::kKeys, kStripSize};
  const int64_t per_head = int64_t{problem.batch} * slots.count();
  parallel_for(problem.reproducible ? ThreadPool{1, {}} : pool, per_head * problem.query_heads,
               [&](int64_t index) {
                 const HeldTile tile =
                     slots.tile_in(index % per_head / slots.count(), index % slots.count());
                 if (tile.exists(Side::kKeys))
                   kernels.capture_gradients(call, tile, index / per_head);
               });
}

void selected_backward(const Kernels& kernels, const Problem& problem,
                       const BackwardBuffers& buffers, const ThreadPool& pool) {
  const int64_t rows = int64_t{problem.pages.count} * problem.key_heads;
  std::fill_n(static_cast<float*>(buffers.d_key), rows * problem.head_size, 0.0f);
  if (buffers.d_value)
    std::fill_n(static_cast<float*>(buffers.d_value), rows * problem.value_head_size, 0.0f);
  std::vector<uint8_t> locks(rows);
  const SelectedCall call{problem, buffers, locks.data()};
  parallel_for(pool, int64_t{problem.batch} * problem.key_heads, [&](int64_t index) {
    kernels.selected_backward(call, index % problem.batch, index / problem.batch);
  });
}

}  // namespace

void forward(const Problem& problem, const ForwardBuffers& buffers, const ThreadPool& pool) {
  const Kernels& kernels = *kernels_in_use();
  if (problem.selects_keys)
    return serve(kernels, PackedLists(problem, pool).problem(), buffers, pool);
  const bool is_paged_prefill =
      problem.pages && problem.queries > kMaxDecodingQueries && has_countable_cache(problem);
  if (needs_serving(problem) || is_paged_prefill) return serve(kernels, problem, buffers, pool);
  if (suits_decoding(problem) && !(problem.features & (kMaskFunction | kMaxLogits)))
    return decode(kernels, problem, buffers, pool);
  const IndexedSegments keys(problem, Side::kKeys);
  for_each_query_tile(problem, pool, [&](const HeldTile& tile, int head) {
    kernels.forward(problem, buffers, keys.index(), tile, head);
  });
}

void backward(const Problem& problem, const BackwardBuffers& buffers, const ThreadPool& pool) {
  const Kernels& kernels = *kernels_in_use();
  if (problem.selects_keys)
    return selected_backward(kernels, PackedLists(problem, pool).problem(), buffers, pool);
  std::vector<RowStatistics> statistics(int64_t{problem.batch} * problem.query_heads *
                                        problem.queries);
  const IndexedSegments queries(problem, Side::kQueries);
  const BackwardCall call{problem, buffers, statistics.data(), queries.index()};
  for_each_query_tile(problem, pool, [&](const HeldTile& tile, int head) {
    kernels.gather_statistics(call, tile, head);
  });
  if (buffers.centring) {
    parallel_for(pool, CentreTile::count(problem),
                 [&](int64_t tile) { kernels.find_centres(call, tile); });
  }
  compute_gradients(kernels, call, pool);
  if (buffers.has_capture_gradients()) sum_capture_gradients(kernels, call, pool);
  if (!buffers.d_bias.data) return;
  parallel_for(pool, BiasGradientTile::count(buffers.d_bias),
               [&](int64_t tile) { kernels.bias_gradient(call, tile); });
}

void tangent(const Problem& problem, const TangentBuffers& buffers, const ThreadPool& pool) {
  const Kernels& kernels = *kernels_in_use();
  const IndexedSegments keys(problem, Side::kKeys);
  for_each_query_tile(problem, pool, [&](const HeldTile& tile, int head) {
    kernels.tangent(problem, buffers, keys.index(), tile, head);
  });
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels* kernels : usable_kernels()) names.push_back(kernels->instruction_set);
  return names;
}

void use_instruction_set(const std::string& name) {
  for (const Kernels* kernels : usable_kernels()) {
    if (name == kernels->instruction_set) return kernels_in_use().store(kernels);
  }
  throw std::invalid_argument("this processor cannot run the instruction set " + name);
}

}  // namespace jax_attn::cpu
