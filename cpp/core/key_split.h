// Split-KV: shares the jobs of a decoding call between workers, by their live keys.
//
// The costs of all jobs, in tiles of keys, are laid end to end and cut into equal shares. So a long
// job is split between many workers, and one worker may do many short ones. A worker does all key
// heads of its share. It finds that from the lengths, and the host fixes only the number of
// workers.
#pragma once

#include <cstdint>

#include "core/decoding.h"
#include "core/portability.h"

namespace jax_attn {

// What one worker does of one job.
struct JobPart {
  int job_index;
  Job job;
  int worker;
  Interval workers;  // that have parts of the job
  Interval steps;

  JAX_ATTN_INLINE bool is_whole() const { return workers.size() == 1; }
};

// A job, and the total cost of those before it.
struct JobCursor {
  int job = 0;
  int64_t start = 0;
};

class KeySplit {
 public:
  // In tiles. Beginning and ending a job costs about so many, and no smaller share pays its merge.
  static constexpr int kJobCost = 2, kSmallestShare = 2;

  JAX_ATTN_INLINE KeySplit(int64_t total_cost, int workers)
      : share_(greater<int64_t>(ceil_div<int64_t>(total_cost, workers), kSmallestShare)) {}

  // A job without keys still has zeros to write, and so costs one tile.
  JAX_ATTN_INLINE static int cost_of(int tiles) { return kJobCost + greater(tiles, 1); }

  JAX_ATTN_INLINE static int64_t cost_of(const Problem& problem, const Jobs& jobs, Interval run) {
    int64_t length = 0;
    for (int i = run.begin; i < run.end; ++i) length += cost_of(jobs.at(problem, i).tiles);
    return length;
  }

  // More would have nothing to do, whatever the lengths.
  JAX_ATTN_INLINE static int64_t most_workers(const Problem& problem, const Jobs& jobs) {
    const int64_t cost = int64_t{jobs.count} * cost_of(ceil_div(problem.keys, kKeyTile));
    return ceil_div<int64_t>(cost, kSmallestShare);
  }

  JAX_ATTN_INLINE int64_t start_of(int worker) const { return worker * share_; }

  // Calls `visit(part)` for each of the worker's. `from` must not lie past the start of its share.
  template <class Visit>
  JAX_ATTN_INLINE void for_each_part(const Problem& problem, const Jobs& jobs, int worker,
                                     JobCursor from, Visit visit) const {
    JAX_ATTN_NO_UNROLL
    for (; from.job < jobs.count && from.start + kJobCost < start_of(worker + 1); ++from.job) {
      const Job job = jobs.at(problem, from.job);
      const int64_t first = from.start + kJobCost;
      from.start += cost_of(job.tiles);
      if (from.start <= start_of(worker)) continue;
      const Interval workers{int(first / share_), int((from.start - 1) / share_) + 1};
      const Interval steps{int(clamp<int64_t>(start_of(worker) - first, 0, job.tiles)),
                           int(clamp<int64_t>(start_of(worker + 1) - first, 0, job.tiles))};
      visit(JobPart{from.job, job, worker, workers, steps});
    }
  }

 private:
  int64_t share_;
};

// Where the parts of split jobs lie in PartialResults. Only a worker's first and last job can be
// split, so it has two slots, each with the rows of all key heads.
struct SplitJobs {
  static constexpr int kWorkerSlots = 2;

  Jobs jobs;
  int key_heads;
  Interval* workers;  // of each job, which its first worker writes

  JAX_ATTN_INLINE int rows_of_job() const { return key_heads * jobs.rows; }
  JAX_ATTN_INLINE int64_t partial_rows(int worker_count) const {
    return int64_t{worker_count} * kWorkerSlots * rows_of_job();
  }

  JAX_ATTN_INLINE int first_partial_row(Interval workers_of_job, int worker) const {
    return (worker * kWorkerSlots + (worker == workers_of_job.begin)) * rows_of_job();
  }

  // What a merge asks, for each of `size()` rows. A row of fewer than two parts needs none.
  struct Row {
    const SplitJobs& split;
    ResultRow result;
    Interval workers;
    int within_job;

    JAX_ATTN_INLINE int parts() const { return workers.size(); }
    JAX_ATTN_INLINE int partial_row(int part) const {
      return split.first_partial_row(workers, workers.begin + part) + within_job;
    }
  };

  JAX_ATTN_INLINE int size() const { return jobs.count * rows_of_job(); }

  JAX_ATTN_INLINE Row row(const Problem& problem, int index) const {
    const int job = index / rows_of_job(), within_job = index % rows_of_job();
    const Interval rows = jobs.rows_of(problem, job);
    const int row = rows.begin + within_job % jobs.rows;
    const GroupRow own = jobs.row(within_job / jobs.rows, row);
    return {*this,
            {jobs.entry_of(job), own.query, own.head},
            rows.contains(row) ? workers[job] : Interval{},
            within_job};
  }
};

}  // namespace jax_attn
