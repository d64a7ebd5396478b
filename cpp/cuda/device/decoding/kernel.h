// A block of the decoding kernel: some neighbouring key heads of one worker's share.
//
// The warps of all those heads keep in step, so that between them they read long runs of memory.
#pragma once

#include <cstdint>

#include "cuda/device/decoding/rows.h"
#include "cuda/device/mma/products.h"
#include "cuda/device/passes/lanes.h"
#include "cuda/device/warp/online_softmax.h"
#include "gpu/split_kv.h"

namespace jax_attn::decoding {

template <class Tiles>
struct HeadStorage {
  template <int kRows>
  using Tile = mma::SharedTile<typename Tiles::Element, kRows, Tiles::kHeadSize>;

  Tile<Tiles::kRows> query;
  Tile<kKeyTile> key[Tiles::kStages];
  Tile<kKeyTile> value[Tiles::kStages];
  int64_t run_costs[gpu::kRuns];  // the first head's serve the block
};

template <class Tiles>
class PartOfJob {
  using Element = typename Tiles::Element;
  using Math = typename Tiles::Math;
  using Features = typename Tiles::Features;
  using Scores = typename Tiles::Scores;
  using Softmax = warp::OnlineSoftmax<Element, Scores, true>;
  using Out = mma::WeightedSum<Element, Tiles::kHeadSize>;
  static constexpr int kStages = Tiles::kStages, kThreads = Tiles::kThreads;

 public:
  JAX_ATTN_DEVICE PartOfJob(const Params& params, HeadStorage<Tiles>& shared, const JobPart& part,
                            int key_head)
      : params_(params),
        problem_(params.problem),
        shared_(shared),
        part_(part),
        job_(part.job),
        key_head_(key_head),
        first_row_(warp::index() % Tiles::kWarps * warp::kRows),
        scale_(problem_.scale(job_.sequence.batch)),
        remaining_(warp::remaining_scale<Features>(problem_, scale_)),
        unmasked_(remaining_.sign == 1.0f ? job_.unmasked(problem_) : Interval{}),
        policy_(ptx::cache_policy(/*evicts_first=*/params.split.jobs.per_entry == 1)),
        softmax_(remaining_.magnitude) {
    mma::clear(out_);
  }

  JAX_ATTN_DEVICE void run() {
    if (!part_.steps.empty()) attend();
    store_rows<Element>(params_, part_, key_head_, first_row_, softmax_, out_[0]);
  }

 private:
  // Loads run all but one stage ahead. The first goes before all other preparation, which then
  // takes place while it is in flight.
  JAX_ATTN_DEVICE void attend() {
    const Interval steps = part_.steps;
    looked_up_ = job_.look_up(problem_, steps.begin);
#pragma unroll 1
    for (int i = 0; i < kStages - 1; ++i) {
      load_if_there(steps.begin + i);
      if (i == 0) load_queries();
      ptx::commit_copies();
    }
    const ThreadRows<Scores> rows(params_, job_, key_head_, first_row_);
    typename Softmax::template EarlierOutput<Out> earlier;
#pragma unroll 1
    for (int step = steps.begin; step < steps.end; ++step) {
      ptx::wait_for_all_but_latest_groups<kStages - 2>();
      ptx::sync_block();
      load_if_there(step + kStages - 1);
      ptx::commit_copies();  // even an empty group, so that the wait always covers its own step
      if (first_row_ < job_.live_rows) absorb(rows, step);
      if (const typename Softmax::RunEnd end{steps.end - 1u - step, uint32_t(steps.size())})
          [[unlikely]]
        softmax_.end_run(end, out_[0], earlier);
    }
    ptx::sync_block();
  }

  JAX_ATTN_DEVICE void load_if_there(int step) {
    if (step >= part_.steps.end) return;
    load_tile(job_.locate(problem_, step, looked_up_), stage_of(step));
    if (step + 1 < part_.steps.end) looked_up_ = job_.look_up(problem_, step + 1);
  }

  JAX_ATTN_DEVICE static uint32_t stage_of(uint32_t step) { return step % kStages; }

  JAX_ATTN_DEVICE void load_queries() {
    const Element* const queries = static_cast<const Element*>(params_.buffers.query);
    shared_.query.template gather<kThreads, false>(
        policy_, {0, job_.live_rows}, problem_.head_size, [&](int row) {
          if (row >= job_.live_rows) return queries;  // spares most rounds their division
          const GroupRow own = params_.split.jobs.row(key_head_, job_.rows.begin + row);
          return queries + problem_.query_layout().offset(job_.sequence.batch, own.query, own.head);
        });
  }

  // Keys outside the band become zeros, as they may be NaN or belong to a page that was freed.
  JAX_ATTN_DEVICE void load_tile(KeyTile tile, int stage) {
    const auto load = [&](auto& target, const void* array, int channels) {
      const int row_stride = problem_.key_heads * channels;
      const Element* const first =
          static_cast<const Element*>(array) + tile.stored_row * row_stride + key_head_ * channels;
      target.template gather<kThreads, true>(
          policy_, job_.keys.relative_to(tile.first), channels,
          [&](int row) { return first + int64_t{row} * row_stride; });
    };
    load(shared_.key[stage], params_.buffers.key, problem_.head_size);
    load(shared_.value[stage], params_.buffers.value, problem_.value_head_size);
  }

  JAX_ATTN_DEVICE void absorb(const ThreadRows<Scores>& rows, int step) {
    const int first_key = job_.first_key(step);
    const bool needs_mask = !unmasked_.contains(Interval::of_size(first_key, kKeyTile));
    const warp::ElementBits visible = needs_mask ? rows.visible(first_key) : warp::ElementBits{};
    Scores scores[1];
    mma::clear(scores);
    mma::add_scores<Math>(scores, shared_.query, first_row_, shared_.key[stage_of(step)]);

    const auto place = [&] { return typename ThreadRows<Scores>::Place{rows, first_key}; };
    const auto add_bias = [&](Scores& own, float factor) {
      rows.add_bias(own, factor, first_key, visible);
    };
    ScoreHook<Features>::score(warp::hook_tile<Features>(problem_, place, add_bias), scores[0],
                               scale_);
    if (needs_mask) warp::hide_scores<Features>(problem_, scores[0], visible, scale_);

    typename Softmax::Weights weights[1];
    softmax_.absorb(scores[0], weights[0], out_[0]);
    if (problem_.dropout) weights[0].keep_only(rows.kept_by_dropout(first_key));
    mma::add_weighted_rows<Math>(out_, weights, shared_.value[stage_of(step)]);
  }

  const Params& params_;
  const Problem& problem_;
  HeadStorage<Tiles>& shared_;
  const JobPart& part_;
  const Job& job_;
  const int key_head_;
  const int first_row_;  // of this warp, within the job
  const float scale_;
  const LogitScale remaining_;
  const Interval unmasked_;
  const ptx::CachePolicy policy_;
  int looked_up_;  // for the next load
  Softmax softmax_;
  Out out_[1];
};

template <class Tiles>
JAX_ATTN_DEVICE void run_kernel(Forward<Tiles>, const Params& params) {
  static_assert(sizeof(HeadStorage<Tiles>) == Tiles::kHeadBytes);
  static_assert(Tiles::kHeadBytes <= mma::kSmallSharedBytes, "one head fits every GPU");
  ptx::let_next_kernel_start();

  HeadStorage<Tiles>* const heads = &ptx::shared_storage<HeadStorage<Tiles>>();
  const int own = Tiles::kMaxBlockHeads > 1 ? warp::index() / Tiles::kWarps : 0;
  const uint32_t number = ptx::block_index() * params.block_heads + own;
  const int worker = number / params.problem.key_heads,
            key_head = number % params.problem.key_heads;
  gpu::for_each_part<passes::Lanes>(params, heads[0].run_costs, worker, [&](const JobPart& part) {
    if (worker == part.workers.begin && key_head == 0 && ptx::thread_index() == 0) {
      params.split.workers[part.job_index] = part.workers;
    }
    PartOfJob<Tiles>(params, heads[own], part, key_head).run();
  });
}

}  // namespace jax_attn::decoding
