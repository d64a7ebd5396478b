// The decoding kernel. A block is one wave, which does one key head of a worker's share.
//
// Each key is used once, so keys and values go from global memory straight into operands. A wave
// has one tile in flight, and the other waves of its compute unit cover the wait.
#include "gpu/split_kv.h"
#include "rocm/gfx942/global_rows.h"
#include "rocm/gfx942/held_rows.h"
#include "rocm/gfx942/online_softmax.h"
#include "rocm/gfx942/params.h"

namespace jax_attn::gfx942 {

template <class Element, int kHead>
class PartOfJob {
  static constexpr int kFragments = kDecodingFragments;
  static_assert(kKeyTile == kFragment, "a tile of keys is one fragment");

 public:
  JAX_ATTN_DEVICE PartOfJob(const Problem& problem, const JobPart& part, int key_head)
      : part_(part),
        job_(part.job),
        key_head_(key_head),
        scale_(LogitScale::from(problem.scale(job_.sequence.batch))),
        unmasked_(job_.unmasked(problem)) {}

  JAX_ATTN_DEVICE void run() {
    if (!part_.steps.empty()) attend();
    store();
  }

 private:
  JAX_ATTN_DEVICE static int row_in_job(Lane lane, int fragment) {
    return fragment * kFragment + lane.row;
  }

  JAX_ATTN_DEVICE GroupRow group_row(const Jobs& jobs, int row) const {
    return jobs.row(key_head_, job_.rows.begin + row);
  }

  JAX_ATTN_DEVICE void attend() {
    const auto& params = isa::argument<DecodingParams>();
    const Problem& problem = params.problem;
    load_queries();
    int looked_up = job_.look_up(problem, part_.steps.begin);
    JAX_ATTN_NO_UNROLL
    for (int step = part_.steps.begin; step < part_.steps.end; ++step) {
      const KeyTile tile = job_.locate(problem, step, isa::uniform(looked_up));
      const auto keys = source(params.buffers.key, problem.key_layout(), tile)
                            .template load_rows<kHead>(Lane::own());
      const auto values = source(params.buffers.value, problem.value_layout(), tile)
                              .template load_columns<kHead>(Lane::own(), first_own_key());
      if (step + 1 < part_.steps.end) looked_up = job_.look_up(problem, step + 1);
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        if (i == 0 || i * kFragment < job_.live_rows) absorb(i, tile.first, keys, values);
      }
    }
  }

  JAX_ATTN_DEVICE static int first_own_key() { return Runs<kKeyTile>::first(Lane::own().quarter); }

  // Rows that are not live repeat the last that is, and are dropped at the end.
  JAX_ATTN_DEVICE void load_queries() {
    const auto& params = isa::argument<DecodingParams>();
    const Problem& problem = params.problem;
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      rows_[i] =
          group_row(params.split.jobs, lesser(row_in_job(Lane::own(), i), job_.live_rows - 1));
      const Element* const row =
          static_cast<const Element*>(params.buffers.query) +
          problem.query_layout().offset(job_.sequence.batch, rows_[i].query, rows_[i].head);
      queries_[i] = Rows<kHead>::load(Lane::own(), row, problem.head_size).times(scale_.sign);
    }
  }

  // Keys outside the band become zeros, as they may be NaN or belong to a page that was freed.
  JAX_ATTN_DEVICE GlobalTile source(const void* array, Layout layout, KeyTile tile) const {
    return GlobalRows::of(array, layout, layout.offset(0, 0, key_head_))
        .tile(tile.stored_row, job_.keys.relative_to(tile.first).intersect({0, kKeyTile}));
  }

  JAX_ATTN_DEVICE void absorb(int fragment, int first_key, const Rows<kHead>& keys,
                              const Columns<kHead>& values) {
    Accumulator scores[1] = {};
#pragma unroll
    for (int i = 0; i < keys.kChunks; ++i)
      add_scores<Element>(scores[0], keys.chunks[i], queries_[fragment].chunks[i]);
    if (!unmasked_.contains(Interval::of_size(first_key, kKeyTile))) {
      const uint32_t visible =
          rows_[fragment].visible(isa::argument<DecodingParams>().problem, job_, first_key);
      replace_hidden(scores[0], visible >> first_own_key(), 0, -kInfinity);
    }
    Operand weights[1];
    softmax_[fragment].template absorb<Rounding::kNearestEven>(scores, scale_.magnitude * kLog2E,
                                                               weights);
#pragma unroll
    for (int i = 0; i < values.kWords; ++i)
      softmax_[fragment].out.add(i, values.transposed(i), weights[0]);
  }

  JAX_ATTN_DEVICE void store() {
    const auto& params = isa::argument<DecodingParams>();
    const Problem& problem = params.problem;
    const Lane lane = Lane::unhoisted();
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      const int row = row_in_job(lane, i);
      const bool exists = row < job_.rows.size();
      if (row >= job_.live_rows) softmax_[i] = {};
      if (part_.is_whole()) {
        softmax_[i].store_result(lane, problem, params.buffers,
                                 group_row(params.split.jobs, row).result(job_), exists,
                                 params.rounding);
      } else {
        const SplitJobs& split = params.split;
        const int first =
            split.first_partial_row(part_.workers, part_.worker) + key_head_ * split.jobs.rows;
        softmax_[i].store_part(lane, problem, params.partials, first + row, exists);
      }
    }
  }

  const JobPart& part_;
  const Job& job_;
  const int key_head_;
  const LogitScale scale_;
  const Interval unmasked_;
  GroupRow rows_[kFragments];
  Rows<kHead> queries_[kFragments];
  OnlineSoftmax<Element, kHead> softmax_[kFragments];
};

template <class Element, int kHead>
JAX_ATTN_DEVICE void run_decoding() {
  const auto& params = isa::argument<DecodingParams>();
  JAX_ATTN_LDS int64_t run_costs[gpu::kRuns];
  const uint32_t block = Lanes::block();
  const int worker = block / params.problem.key_heads, key_head = block % params.problem.key_heads;
  gpu::for_each_part<Lanes>(params, run_costs, worker, [&](const JobPart& part) {
    if (worker == part.workers.begin && key_head == 0 && Lanes::thread() == 0) {
      params.split.workers[part.job_index] = part.workers;
    }
    PartOfJob<Element, kHead>(isa::argument<DecodingParams>().problem, part, key_head).run();
  });
}

#define JAX_ATTN_DECODING(name, Element, head)                               \
  JAX_ATTN_KERNEL(kWaveLanes, kWavesPerSimd) name##_##head(DecodingParams) { \
    run_decoding<Element, head>();                                           \
  }

JAX_ATTN_DECODING(decoding_bf16, BFloat16, 64)
JAX_ATTN_DECODING(decoding_bf16, BFloat16, 128)
JAX_ATTN_DECODING(decoding_f16, Float16, 64)
JAX_ATTN_DECODING(decoding_f16, Float16, 128)

}  // namespace jax_attn::gfx942
