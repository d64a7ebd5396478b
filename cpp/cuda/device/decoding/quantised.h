// A block of the decoding kernel for quantised caches. Its warps take neighbouring key heads and
// keep in step, so that between them they read long runs of memory.
#pragma once

#include "cuda/device/decoding/quantised_config.h"
#include "cuda/device/decoding/quantised_products.h"
#include "cuda/device/serving/result.h"
#include "cuda/device/serving/rows.h"
#include "cuda/device/warp/online_softmax.h"

namespace jax_attn::decoding {

template <class Element, class Tiles>
struct QuantisedStorage {
  serving::StagedSlab<Element, Tiles::kHeadSize> slabs[Tiles::kStages][serving::kSides];
  serving::Run run;
  serving::SharedRun of_block;  // the first head's serves all
};

template <class Element, class Tiles>
class QuantisedRun {
  using Products = SlabProducts<Element, Tiles::kHeadSize, Tiles::kFormat>;
  using Features = typename Tiles::Features;
  using Scores = typename Products::Scores;
  using Softmax = warp::OnlineSoftmax<Element, Scores, false>;
  using RowTile = serving::RowTile<Scores>;
  using Key = serving::KeySource::Key;

 public:
  using Out = typename Products::Out;

  JAX_ATTN_DEVICE QuantisedRun(const serving::Params& params,
                               QuantisedStorage<Element, Tiles>& shared)
      : params_(params),
        problem_(params.problem),
        shared_(shared),
        run_(shared.run),
        keys_(params, run_, serving::kKeys),
        scale_(problem_.scale(run_.request.entry)),
        unmasked_(RowTile::template unmasked<Features>(problem_, run_, scale_)),
        softmax_(warp::remaining_scale<Features>(problem_, scale_).magnitude) {
    out_.clear();
  }

  JAX_ATTN_DEVICE void run(serving::EarlierRuns<Out>& earlier) {
    if (const int steps = ptx::uniform(run_.steps); steps > 0) attend(steps);
    out_.scale(Products::kOutputFactor);
    serving::finish_run<Element>(params_, run_, 0, softmax_, out_, earlier);
  }

 private:
  // Copies run all but one stage ahead, and the ids of their pages a step further.
  JAX_ATTN_DEVICE void attend(int steps) {
    constexpr int kAhead = Tiles::kStages - 1;
    const int first_key = ptx::uniform(run_.first_key<Tiles::kStreamed>());
    const auto look_up = [&](int step) {
      return keys_.look_up(first_key + step * Tiles::kStreamed + keys_.lane);
    };
    Key next = look_up(0);
    load_queries();
#pragma unroll 1
    for (int step = -kAhead; step < steps; ++step) {
      ptx::wait_for_all_but_latest_groups<kAhead - 1>();
      ptx::sync_block();
      if (step + kAhead < steps) start_slabs(step + kAhead, next);
      ptx::commit_copies();  // even an empty group, so that the wait always covers its own step
      next = look_up(step + kAhead + 1);
      if (step >= 0) absorb(step, first_key + step * Tiles::kStreamed);
    }
  }

  JAX_ATTN_DEVICE void start_slabs(uint32_t step, Key key) {
    auto& slabs = shared_.slabs[step % Tiles::kStages];
    slabs[serving::kKeys].start(keys_, key, Tiles::kFormat);
    slabs[serving::kValues].start(keys_.with(params_.cache[serving::kValues]), key, Tiles::kFormat);
  }

  JAX_ATTN_DEVICE void load_queries() {
    using Channels = warp::Run<Element, Out::kRun>;
#pragma unroll
    for (int i = 0; i < warp::kThreadRows; ++i) {
      const int row = serving::query_row(problem_, run_, warp::fragment_row(i));
      const Element* const own = static_cast<const Element*>(params_.buffers.query) +
                                 int64_t{row} * problem_.head_size + Out::first_column();
#pragma unroll
      for (int run = 0; run < Out::kThreadColumns / Out::kRun; ++run) {
        const int first = Out::column_offset(run * Out::kRun);
        Products::set_queries(queries_, i, run,
                              row != serving::kNoRow && first < problem_.head_size
                                  ? Channels::at(own + first)
                                  : Channels{});
      }
    }
  }

  JAX_ATTN_DEVICE void absorb(uint32_t step, int first_key) {
    const auto& slabs = shared_.slabs[step % Tiles::kStages];
    Scores scores;
    scores.clear();
    Products::add_scores(scores, queries_, slabs[serving::kKeys], keys_.lane);
    RowTile{problem_, run_, 0, first_key}.template make_logits<Features>(scores, scale_, unmasked_);
    typename Softmax::Weights weights;
    softmax_.absorb(scores, weights, out_);
    Products::add_values(out_, weights, slabs[serving::kValues], keys_.lane);
  }

  const serving::Params& params_;
  const Problem& problem_;
  QuantisedStorage<Element, Tiles>& shared_;
  const serving::Run& run_;
  const serving::KeySource keys_;
  const float scale_;
  const Interval unmasked_;
  Softmax softmax_;
  typename Products::Queries queries_;
  Out out_;
};

template <class Element, class Tiles>
JAX_ATTN_DEVICE void run_kernel(Quantised<Element, Tiles>, const serving::Params& params) {
  using Storage = QuantisedStorage<Element, Tiles>;
  static_assert(sizeof(Storage) == Tiles::kHeadBytes);
  Storage* const heads = &ptx::shared_storage<Storage>();
  serving::EarlierRuns<typename QuantisedRun<Element, Tiles>::Out> earlier;
  heads[0].of_block.for_each(params, [&](const serving::Run& run) {
    const int own = warp::index();
    if (warp::lane() == 0) heads[own].run = run.for_later_head(params.problem, own);
    ptx::sync_warp();
    QuantisedRun<Element, Tiles>(params, heads[own]).run(earlier);
  });
}

}  // namespace jax_attn::decoding
