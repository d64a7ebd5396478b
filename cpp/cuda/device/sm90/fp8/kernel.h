// The Hopper forward kernel in FP8. A consumer holds 64 queries, and quantised tiles stream past.
#pragma once

#include <cstdint>

#include "cuda/device/scores/hook.h"
#include "cuda/device/sm90/fp8/producer.h"
#include "cuda/device/sm90/fp8/softmax_ping_pong.h"
#include "cuda/device/sm90/matmul.h"
#include "cuda/device/sm90/specialised_block.h"

namespace jax_attn::sm90 {

template <class Element, class Tiles>
class Fp8Consumer {
  static constexpr int kHeadSize = Tiles::kHeadSize;

 public:
  using Storage = Fp8Storage<Tiles>;

  JAX_ATTN_DEVICE Fp8Consumer(const Fp8Params<kHeadSize>& params, Storage& shared, int consumer)
      : call_(params.call),
        shared_(shared),
        first_row_(consumer * kWarpgroupRows),
        ping_pong_(consumer) {}

  JAX_ATTN_DEVICE void run() {
    for (uint32_t item = 0; shared_.queue.has(item); ++item) {
      const gpu::Task& task = shared_.queue[item];
      fp8::RowTotals totals;
      if (ptx::uniform(task.steps) > 0) {
        const fp8::Softmax softmax = attend(task);
        totals = rows(task).restore(softmax, shared_.row_terms[thread()], out_);
      } else {
        out_.clear();
      }
      rows(task).store(totals, out_);
      shared_.queue.pop(item);
    }
  }

 private:
  using Tile = fp8::Tile<kHeadSize>;
  static constexpr int kPeriod = Tiles::kTilesBetweenPromotions;

  // Scores and outputs leave no registers for the previous tile's weights, so a warpgroup does one
  // thing at a time. The three of them overlap one another.
  JAX_ATTN_DEVICE fp8::Softmax attend(const gpu::Task& task) {
    const int steps = ptx::uniform(task.steps);
    const Interval unmasked = warp::unmasked_keys(
        task.sequence.visibility, Interval::of_size(task.first_row + first_row_, kWarpgroupRows));
    acquire_queries(task);
    fp8::Softmax softmax;
    out_.clear();

#pragma unroll 1
    for (int done = 0, until_promotion = 0; done < steps; ++done, ++item_) {
      const Tile& tile = shared_.tiles[shared_.pipeline.stage(item_)];
      shared_.pipeline.wait(item_);
      finish_products<0>(out_);
      if (done > 0) shared_.pipeline.release(item_ - 1);

      const warp::ElementBits shown = shown_by_pattern(task);

      // What can be done without the scores is done beside their product.
      fp8::Scores scores;
      start_scores(scores, tile);
      const bool restarts_sum = until_promotion == 0;
      until_promotion = (restarts_sum ? kPeriod : until_promotion) - 1;
      if (restarts_sum && done > 0) promote(softmax, done > kPeriod);
      const fp8::TileLabel label = ptx::load_shared(&tile.label);
      const bool needs_mask =
          !unmasked.contains(Interval::of_size(ptx::uniform(label.first_key), fp8::kTileKeys));
      const fp8::LogitFactors factors(shared_.row_terms[thread()], label.key_scale);
      finish_products<0>(scores);

      if (needs_mask) rows(task).hide(scores, label.first_key);
      if (Tiles::kMayHaveMap && ptx::any_lane(~(shown.rows[0] & shown.rows[1]) != 0))
        warp::keep_only(scores, shown, -kInfinity);
      softmax.follow_maxima(scores, factors, out_);
      ping_pong_.wait();
      scores.pin();
      softmax.exponentiate<Tiles::kColumnsInTurn>(scores, factors, weights_,
                                                  [&](float sum) { ping_pong_.signal_after(sum); });

      start_product<Into::kAccumulate, fp8::kTileKeys>(out_, weights_, operand_of(tile.values),
                                                       restarts_sum);
    }
    finish_products<0>(out_);
    shared_.pipeline.release(item_ - 1);
    if (steps > kPeriod) shared_.promoted.add_to(thread(), out_, softmax);
    return softmax;
  }

  // Of the present tile. Its loads take the registers that the scores will have.
  JAX_ATTN_DEVICE warp::ElementBits shown_by_pattern(const gpu::Task& task) const {
    if constexpr (Tiles::kMayHaveMap) {
      const gpu::Step step = ptx::load_shared(&shared_.steps[shared_.pipeline.stage(item_)]);
      if (ptx::uniform(step.partial))
        return rows(task)
            .tile(ptx::uniform(step.first))
            .template visible<typename Tiles::Features>(true);
    }
    return {};
  }

  // The next product must overwrite the outputs.
  JAX_ATTN_DEVICE void promote(const fp8::Softmax& softmax, bool has_before) {
    if (has_before) shared_.promoted.add_to(thread(), out_, softmax);
    shared_.promoted.store(thread(), out_, softmax);
  }

  // Among the consumers'.
  JAX_ATTN_DEVICE static int thread() { return ptx::thread_index() - kWarpgroupThreads; }

  JAX_ATTN_DEVICE fp8::WarpRows<Element, kHeadSize> rows(const gpu::Task& task) const {
    return {call_, task, first_row_ + warp_first_row()};
  }

  JAX_ATTN_DEVICE void acquire_queries(const gpu::Task& task) {
    shared_.row_terms[thread()] = rows(task).quantise(query_);
    if constexpr (!Tiles::kQueryInRegisters) {
#pragma unroll
      for (int i = 0; i < query_.kSteps * 4; ++i) {
        const int row = rows(task).first_in_tile + warp::fragment_row(i % 2);
        uint4& chunk = shared_.queries.chunks[i / 2][row];
        ptx::store_shared_words(
            ptx::shared_address(&chunk) + warp::lane_in_quad() * sizeof(uint32_t),
            {query_.registers[i / 4][i % 4]});
      }
      ptx::fence_async_proxy();
      ptx::named_barrier_sync(ping_pong_.kEndOfBarriers + first_row_ / kWarpgroupRows,
                              kWarpgroupThreads);
    }
  }

  JAX_ATTN_DEVICE void start_scores(fp8::Scores& scores, const Tile& tile) {
    if constexpr (Tiles::kQueryInRegisters) {
      start_product<Into::kOverwrite, kHeadSize>(scores, query_, operand_of(tile.keys));
    } else {
      start_product<Into::kOverwrite, kHeadSize>(scores, operand_of(shared_.queries, first_row_),
                                                 operand_of(tile.keys));
    }
  }

  const fp8::Call<kHeadSize>& call_;
  Storage& shared_;
  const int first_row_;
  const SoftmaxPingPong<Storage::Consumers::kConsumers> ping_pong_;
  uint32_t item_ = 0;

  Operand<Float8, kHeadSize> query_;
  fp8::Weights weights_;
  Accumulator<kHeadSize> out_;  // since the last promotion
};

template <class Element, int kHeadSize, class Features>
JAX_ATTN_DEVICE void run_kernel(Fp8Forward<Element, kHeadSize, Features>,
                                const Fp8Params<kHeadSize>& params) {
  using Tiles = Fp8Variant<kHeadSize, Features>;
  run_specialised_block<Fp8Roles<Tiles>, Fp8Producer<Tiles>, Fp8Consumer<Element, Tiles>>(params);
}

}  // namespace jax_attn::sm90
