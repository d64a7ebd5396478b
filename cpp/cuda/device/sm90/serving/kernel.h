// The operations with which the Hopper forward loop serves. Each consumer holds 64 rows of a task.
#pragma once

#include "cuda/device/serving/result.h"
#include "cuda/device/serving/rows.h"
#include "cuda/device/sm90/forward/kernel.h"
#include "cuda/device/sm90/serving/producer.h"

namespace jax_attn::sm90 {

template <class Element, class Tiles>
class ServingOperations : public ForwardProducts<Element, Tiles, ServingStorage<Element, Tiles>> {
  using Products = typename ServingOperations::ForwardProducts;
  using Products::consumer_, Products::first_in_tile, Products::first_row, Products::shared_;

 public:
  using typename Products::Features, typename Products::Out, typename Products::Scores,
      typename Products::Softmax, typename Products::Storage, typename Products::Weights;
  using Params = ServingParams;
  using BetweenTasks = serving::EarlierRuns<Out>;
  static constexpr bool kHasLongTasks = false;  // they come cut into runs

  JAX_ATTN_DEVICE ServingOperations(const Params& params, Storage& shared, int consumer)
      : Products(shared, consumer), params_(params.common) {}

  JAX_ATTN_DEVICE bool attends(const serving::Run& run) const {
    return ptx::uniform(run.steps > 0 && first_row() < run.rows.size());
  }

  // In decoding the second consumer has no rows.
  JAX_ATTN_DEVICE void sit_out(const serving::Run& run,
                               const PingPong<Storage::kConsumers>& ping_pong) {
    this->pass_on(ptx::uniform(run.steps), ping_pong);
  }

  // Rows of several heads are no box for TMA, so each warp fetches its own.
  JAX_ATTN_DEVICE void await_queries(const serving::Run& run) {
    if (!ptx::uniform(run.is_first)) return;
    serving::copy_queries<Element, Tiles::kHeadSize>(params_, run, first_in_tile(),
                                                     shared_.query[consumer_], warp_first_row());
    ptx::wait_for_copies();
    ptx::fence_async_proxy();
  }

  JAX_ATTN_DEVICE float begin(const serving::Run& run) {
    scale_ = params_.problem.scale(run.request.entry);
    unmasked_ = RowTile::template unmasked<Features>(params_.problem, run, scale_);
    next_key_ = ptx::uniform(run.first_key<Tiles::kStreamed>());
    return warp::remaining_scale<Features>(params_.problem, scale_).magnitude;
  }

  JAX_ATTN_DEVICE gpu::Step step() {
    const int first = next_key_;
    next_key_ += Tiles::kStreamed;
    return {first, false};
  }

  JAX_ATTN_DEVICE void start_scores(Scores& scores) {
    this->multiply_keys(scores, [&] { return shared_.query + consumer_; });
  }

  template <int kStillRunning>
  JAX_ATTN_DEVICE warp::ElementBits finish_scores(Scores& scores, const serving::Run& run,
                                                  gpu::Step step, bool) {
    finish_products<kStillRunning>(scores);
    if constexpr (Tiles::kConverts) shared_.key_scales[this->key_stage()].apply(scores);
    this->release_keys();
    RowTile{params_.problem, run, first_in_tile(), step.first}.template make_logits<Features>(
        scores, scale_, unmasked_);
    return {};
  }

  JAX_ATTN_DEVICE void drop_weights(Weights&, warp::ElementBits) const {}

  template <class AwaitOutput>
  JAX_ATTN_DEVICE void store(const serving::Run& run, const Softmax& softmax, Out& out,
                             BetweenTasks& earlier, AwaitOutput await_output) const {
    await_output();
    serving::finish_run<Element>(params_, run, first_in_tile(), softmax, out, earlier);
  }

 private:
  using RowTile = serving::RowTile<Scores>;

  const serving::Params& params_;
  float scale_;
  Interval unmasked_;
  int next_key_;
};

template <class Element, class Tiles>
JAX_ATTN_DEVICE void run_kernel(Serve<Element, Tiles>, const ServingParams& params) {
  run_specialised_block<typename Tiles::BlockRoles, ServingProducer<Element, Tiles>,
                        ForwardConsumer<ServingOperations<Element, Tiles>>>(params);
}

}  // namespace jax_attn::sm90
