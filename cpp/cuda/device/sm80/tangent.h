// The portable kernel for core/tangent.h. It holds queries, and streams keys and values.
#pragma once

#include "cuda/device/scores/softmax_gradient.h"
#include "cuda/device/scores/softmax_tangent.h"
#include "cuda/device/sm80/block.h"
#include "cuda/device/warp/long_sum.h"

namespace jax_attn::sm80 {

// The same rows of an input and of its tangent.
template <class Element, int kRows, int kColumns, int kRun = 2>
struct DualTile {
  using Tile = SharedTile<Element, kRows, kColumns, kRun>;

  Tile primal;
  Tile tangent;

  struct Source {
    warp::GlobalRows<const Element> primal;
    warp::GlobalRows<const Element> tangent;
  };

  template <int kThreads>
  struct Loader {
    JAX_ATTN_DEVICE explicit Loader(const Source& rows)
        : primal(rows.primal), tangent(rows.tangent) {}

    template <bool kRagged>
    JAX_ATTN_DEVICE void start(DualTile& tile, int first_row) const {
      primal.template start<kRagged>(tile.primal, first_row);
      tangent.template start<kRagged>(tile.tangent, first_row);
    }

    LoaderOf<Tile, kThreads> primal;
    LoaderOf<Tile, kThreads> tangent;
  };
};

template <class Tiles>
struct TangentStorage {
  using Element = typename Tiles::Element;
  using Held = DualTile<Element, Tiles::kHeld, Tiles::kHeadSize>;
  using Streamed = DualTile<Element, Tiles::kStreamed, Tiles::kHeadSize, Tiles::Scores::kRun>;

  Held query;
  Streamed key[Tiles::kStages];
  Streamed value[Tiles::kStages];
  gpu::Task task;
};

template <class Tiles>
class TangentBlock {
  using Element = typename Tiles::Element;
  using Math = typename Tiles::Math;
  using Scores = typename Tiles::Scores;
  using Softmax = warp::SoftmaxTangent<Math, Scores>;
  using Out = WeightedSum<Element, Tiles::kValueSize>;
  static_assert(Tiles::kFragments == 1, "two tiles of scores leave room for no more");

 public:
  using Storage = TangentStorage<Tiles>;

  JAX_ATTN_DEVICE TangentBlock(const TangentParams& params, Storage& shared)
      : params_(params),
        shared_(shared),
        task_(shared.task),
        rows_(params.problem, task_),
        softmax_(params.problem, params.buffers, task_, rows_.first(0)) {
    clear(out_), clear(d_out_);
  }

  JAX_ATTN_DEVICE void run() {
    if (task_.steps > 0) main_loop();
    softmax_.finish(out_[0], d_out_[0]);
  }

 private:
  template <class Tile>
  JAX_ATTN_DEVICE typename Tile::Source source(const void* primal, const void* tangent,
                                               Layout layout, Side side) const {
    const int head = side == Side::kQueries ? task_.head : params_.problem.key_head(task_.head);
    return {input_rows<Element>(primal, layout, task_.sequence, side, head),
            input_rows<Element>(tangent, layout, task_.sequence, side, head)};
  }

  JAX_ATTN_DEVICE void main_loop() {
    using Streamed = typename Storage::Streamed;
    const auto& [problem, buffers, work] = params_;
    start_held_load<Tiles::kThreads>(
        shared_.query,
        source<typename Storage::Held>(buffers.query, buffers.d_query, problem.query_layout(),
                                       Side::kQueries),
        task_.first_row);
    const LoaderOf<Streamed, Tiles::kThreads> keys(
        source<Streamed>(buffers.key, buffers.d_key, problem.key_layout(), Side::kKeys)),
        values(
            source<Streamed>(buffers.value, buffers.d_value, problem.value_layout(), Side::kKeys));

    warp::EarlierRuns<2 * Out::kSize> earlier;
    auto end = warp::RunEnd<Element, Tiles::kStreamed>::before(task_.steps);
    for_each_step<Tiles>(
        work, task_, task_.head,
        [&](gpu::Step step, int stage, auto is_ragged) {
          constexpr bool kRagged = decltype(is_ragged)::value;
          keys.template start<kRagged>(shared_.key[stage], step.first);
          values.template start<kRagged>(shared_.value[stage], step.first);
        },
        [&](gpu::Step step, int stage, bool) {
          if (!rows_.see_nothing_of(step)) accumulate(step, stage);
          if (end.after_step()) [[unlikely]] {
            earlier.prepare(end);
            earlier.collect(end, 0, d_out_[0]);
            earlier.collect(end, Out::kSize, out_[0]);
          }
        });
  }

  JAX_ATTN_DEVICE void accumulate(gpu::Step step, int stage) {
    const auto &key = shared_.key[stage], &value = shared_.value[stage];
    Scores scores[1], d_scores[1];
    clear(scores), clear(d_scores);
    add_scores<Math>(scores, shared_.query.primal, rows_.first_in_tile(), key.primal);
    add_scores<Math>(d_scores, shared_.query.tangent, rows_.first_in_tile(), key.primal);
    add_scores<Math>(d_scores, shared_.query.primal, rows_.first_in_tile(), key.tangent);

    softmax_.exponentiate(scores[0]);
    if (step.partial || !rows_.see_all_of(step)) {
      const auto tile = rows_.tile(0, task_.head, step);
      warp::hide_gradient(tile.template visible<typename Tiles::Features>(step.partial), scores[0],
                          d_scores[0]);
    }
    typename Softmax::Weights weights[1], terms[1];
    softmax_.weigh(scores[0], d_scores[0], terms[0]);
    softmax_.round(scores[0], weights[0]);
    add_weighted_rows<Math>(out_, weights, value.primal);
    add_weighted_rows<Math>(d_out_, terms, value.primal);
    add_weighted_rows<Math>(d_out_, weights, value.tangent);
  }

  const TangentParams& params_;
  Storage& shared_;
  const gpu::Task& task_;
  const WarpRows<Tiles> rows_;
  Softmax softmax_;
  Out out_[1];
  Out d_out_[1];
};

template <class Tiles>
JAX_ATTN_DEVICE void run_kernel(Tangent<Tiles>, const TangentParams& params) {
  run_block<Tiles, TangentBlock<Tiles>>(params);
}

}  // namespace jax_attn::sm80
