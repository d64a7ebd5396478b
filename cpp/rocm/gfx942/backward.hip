// The backward kernels: one holds queries and makes dQ, the other holds keys and makes dK and dV.
//
//   P = exp(logit - lse)    dS = P * (dP - delta)
//
// Both recompute P and dP. In return nothing is summed between blocks, so there are no atomics and
// no float32 copy of dQ, and the gradients are the same in every run.
#include "core/centring.h"
#include "rocm/gfx942/held_rows.h"
#include "rocm/gfx942/lds_tile.h"
#include "rocm/gfx942/params.h"

namespace jax_attn::gfx942 {

// What meets the other side in the scores, and what meets it in dP.
template <class T>
struct Pair {
  T for_scores;   // queries, or keys
  T for_weights;  // the output's gradient, or values
};

struct Input {
  const void* data;
  Layout layout;
  int head;
};

JAX_ATTN_DEVICE Pair<Input> inputs_of(const BackwardParams& params, Side side, int head) {
  const Problem& problem = params.problem;
  const BackwardBuffers& buffers = params.buffers;
  if (side == Side::kQueries) {
    return {{buffers.query, problem.query_layout(), head},
            {buffers.d_out, problem.out_layout(), head}};
  }
  const int key_head = problem.key_head(head);
  return {{buffers.key, problem.key_layout(), key_head},
          {buffers.value, problem.value_layout(), key_head}};
}

// The steps of all of a task's heads.
template <class Tiles>
class Steps {
 public:
  struct Step : gpu::Step {
    int head;
  };

  JAX_ATTN_DEVICE explicit Steps(const gpu::Task& task)
      : task_(task), head_(task.head), stream_(stream_of(head_)), left_(count()) {}

  JAX_ATTN_DEVICE Step take() {
    while (Tiles::kSide == Side::kKeys && left_ == 0) stream_ = stream_of(++head_), left_ = count();
    --left_;
    return {isa::uniform(stream_.take_last()), head_};
  }

 private:
  JAX_ATTN_DEVICE static const gpu::WorkList& work() {
    return isa::argument<BackwardParams>().work;
  }
  JAX_ATTN_DEVICE gpu::TileStream stream_of(int head) const {
    return work().stream<true>(task_, Tiles::shape(), head);
  }
  JAX_ATTN_DEVICE int count() const {
    return isa::uniform(work().steps<true>(task_, head_, stream_));
  }

  const gpu::Task& task_;
  int head_;
  gpu::TileStream stream_;
  int left_;
};

template <class Element, int kHead, class Tiles>
class BackwardWave {
  static constexpr Side kSide = Tiles::kSide;
  static constexpr bool kHoldsKeys = kSide == Side::kKeys;
  static constexpr int kFragments = Tiles::kFragments, kStreamed = Tiles::kStreamed;
  using Run = Runs<kStreamed>;
  using Step = typename Steps<Tiles>::Step;
  using Visible = typename HeldRows<Tiles>::Visible;
  using Tile = LdsTile<kStreamed, kHead>;
  using Sums = WeightedSums<Element, kHead>[kFragments];

  struct Stage {
    Pair<Tile> tiles;
    alignas(Chunk) RowStatistics statistics[kStreamed];  // of streamed queries
  };

 public:
  struct Storage {
    alignas(Chunk) std::byte stages[2][sizeof(Stage)];

    // Of each held query's dS, over one lane's keys. The registers have no room for them.
    float row_sums[kHoldsKeys ? 1 : kFragments][kBlockThreads];
  };

  JAX_ATTN_DEVICE BackwardWave(const gpu::Task& task, Storage& shared)
      : task_(task),
        shared_(shared),
        wave_(Lanes::warp()),
        rows_(task, wave_),
        factor_(isa::uniform(task.scale * kLog2E)),
        gain_(isa::uniform(isa::argument<BackwardParams>().buffers.gain(task.sequence.batch))) {}

  JAX_ATTN_DEVICE void run() {
    load_held();
    if constexpr (!kHoldsKeys) make_statistics();
    if (task_.steps > 0) differentiate();
    store();
  }

 private:
  JAX_ATTN_DEVICE float gain() const { return std::is_same_v<Element, Float16> ? gain_ : 1.0f; }

  JAX_ATTN_DEVICE Rows<kHead> load(Input input, int fragment) const {
    return rows_.template load<Element, kHead>(Lane::own(), fragment, input.data, input.layout,
                                               input.head);
  }

  JAX_ATTN_DEVICE void load_held() {
    const auto& params = isa::argument<BackwardParams>();
    const Pair<Input> inputs = inputs_of(params, kSide, task_.head);
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      held_.for_scores[i] = load(inputs.for_scores, i);
      held_.for_weights[i] = load(inputs.for_weights, i);
    }
  }

  // Stored for the kernel that holds keys, which runs next.
  JAX_ATTN_DEVICE void make_statistics() {
    const auto& params = isa::argument<BackwardParams>();
    const Problem& problem = params.problem;
    const Lane lane = Lane::own();
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      shared_.row_sums[i][Lanes::thread()] = 0.0f;
      const Rows<kHead> out = load({params.buffers.out, problem.out_layout(), task_.head}, i);
      const float dot = out.template dot<Element>(lane, held_.for_weights[i]);
      if (!rows_.is_in_array(rows_.position(lane, i))) continue;
      const int64_t row = problem.row_offset(task_.sequence, task_.head) + rows_.position(lane, i);
      statistics_[i] = RowStatistics::before_dot(params.buffers, row).with_dot(dot, gain());
      centred_row(lane, i).start_sums(statistics_[i]);  // which each lane reads back at the end
      if (lane.quarter != 0) continue;
      params.statistics[row] = statistics_[i];
      if (params.buffers.delta) params.buffers.delta[row] = statistics_[i].delta;
    }
  }

  JAX_ATTN_DEVICE CentredRow centred_row(Lane lane, int fragment) const {
    const auto& params = isa::argument<BackwardParams>();
    return {params.problem, params.buffers, task_.sequence, task_.head,
            rows_.position(lane, fragment)};
  }

  JAX_ATTN_DEVICE Stage* stage(int left) const {
    return reinterpret_cast<Stage*>(shared_.stages[left & 1]);
  }

  JAX_ATTN_DEVICE void differentiate() {
    const Pair<Input> inputs = inputs_of(isa::argument<BackwardParams>(), other(kSide), task_.head);
    streamed_ = {streamed_rows(inputs.for_scores), streamed_rows(inputs.for_weights)};
    Steps<Tiles> steps(task_);
    Step step = steps.take();
    start_load(*stage(task_.steps), step);
    JAX_ATTN_NO_UNROLL
    for (int left = task_.steps; left > 0; --left) {
      isa::finish_loads();
      isa::barrier();
      step = run_step(stage(left), stage(left - 1), shared_.row_sums[0], step, steps, left == 1);
    }
  }

  // Without `restrict` the compiler would wait for the next tile before it reads this one.
  JAX_ATTN_DEVICE Step run_step(const Stage* __restrict own, Stage* __restrict free,
                                float* __restrict row_sums, Step step, Steps<Tiles>& steps,
                                bool is_last) {
    const bool needs_mask = !rows_.see_all_of(step), is_seen = rows_.see_any_of(step);
    Visible visible = 0;
    if (needs_mask && is_seen)
      visible = rows_.visible(isa::argument<BackwardParams>().problem, step.head, step);
    if (!is_last) start_load(*free, step = steps.take());
    if (!is_seen) return step;
    const Lane lane = Lane::unhoisted();
#pragma unroll
    for (int i = 0; i < Run::kFragments; ++i)
      absorb(lane, *own, row_sums + isa::opaque(Lanes::thread()), i, needs_mask, visible);
    return step;
  }

  JAX_ATTN_DEVICE GlobalRows streamed_rows(Input input) const {
    return isa::uniform(
        GlobalRows::of(input.data, input.layout, task_.sequence, other(kSide), input.head));
  }

  JAX_ATTN_DEVICE void start_load(Stage& stage, Step step) const {
    const auto start = [&](Tile& tile, GlobalRows rows) {
      if constexpr (kHoldsKeys) rows = rows.heads_on(step.head - task_.head);
      tile.template start_load<kBlockWaves>(rows.tile(step.first, kStreamed), wave_);
    };
    start(stage.tiles.for_scores, streamed_.for_scores);
    start(stage.tiles.for_weights, streamed_.for_weights);
    if (kHoldsKeys && wave_ == 0) start_statistics(stage, step);
  }

  JAX_ATTN_DEVICE void start_statistics(Stage& stage, Step step) const {
    const auto& params = isa::argument<BackwardParams>();
    static_assert(sizeof(stage.statistics) == kWaveLanes * sizeof(float),
                  "one copy takes them all");
    constexpr int kRowBytes = sizeof(RowStatistics);
    const int absent = greater(-step.first, 0);
    const int64_t row = params.problem.row_offset(task_.sequence, step.head) + step.first + absent;
    isa::start_copy(stage.statistics,
                    isa::make_buffer(params.statistics + row, (kStreamed - absent) * kRowBytes),
                    isa::opaque(Lanes::thread()) * sizeof(float) - absent * kRowBytes);
  }

  JAX_ATTN_DEVICE void absorb(Lane lane, const Stage& stage, float* row_sums, int fragment,
                              bool needs_mask, Visible visible) {
    Pair<Accumulator[kFragments]> products = {};
    multiply_rows(products, lane, stage.tiles, fragment);
    auto& [weights, d_scores] = products;

    through_softmax(weights, d_scores, stage.statistics + Run::first(lane.quarter, fragment));
    if (needs_mask) [[unlikely]] {
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        replace_hidden(weights[i], visible[i], fragment, 0.0f);
        replace_hidden(d_scores[i], visible[i], fragment, 0.0f);
      }
    }
    Pair<Operand[kFragments]> rounded;
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      rounded.for_scores[i] = to_operand<Element>(d_scores[i]);
      rounded.for_weights[i] = to_operand<Element>(weights[i]);
      if constexpr (!kHoldsKeys)
        row_sums[i * kBlockThreads] += sum_of<Element>(rounded.for_scores[i]);
    }
    isa::keep_order();

    multiply_columns(gradients_.for_scores, stage.tiles.for_scores.columns(lane, fragment),
                     rounded.for_scores);
    if constexpr (kHoldsKeys) {
      multiply_columns(gradients_.for_weights, stage.tiles.for_weights.columns(lane, fragment),
                       rounded.for_weights);
    }
  }

  // The scores and dP, whose chunks take turns. Each is loaded while the other is multiplied.
  JAX_ATTN_DEVICE void multiply_rows(Pair<Accumulator[kFragments]>& sums, Lane lane,
                                     const Pair<Tile>& tiles, int fragment) const {
    constexpr int kChunks = Rows<kHead>::kChunks;
    const auto multiply = [](auto& own_sums, Chunk streamed, const auto& held, int chunk) {
      isa::keep_order();
#pragma unroll
      for (int i = 0; i < kFragments; ++i)
        add_scores<Element>(own_sums[i], streamed, held[i].chunks[chunk]);
      isa::keep_order();
    };
    Pair<Chunk> streamed;
    streamed.for_scores = tiles.for_scores.row_chunk(lane, fragment, 0);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      streamed.for_weights = tiles.for_weights.row_chunk(lane, fragment, chunk);
      multiply(sums.for_scores, streamed.for_scores, held_.for_scores, chunk);
      if (chunk + 1 < kChunks)
        streamed.for_scores = tiles.for_scores.row_chunk(lane, fragment, chunk + 1);
      multiply(sums.for_weights, streamed.for_weights, held_.for_weights, chunk);
    }
  }

  // Turns the scores into P, and dP into dS.
  JAX_ATTN_DEVICE void through_softmax(Accumulator (&scores)[kFragments],
                                       Accumulator (&d_weights)[kFragments],
                                       const RowStatistics* streamed) const {
#pragma unroll
    for (int j = 0; j < kLaneElements; ++j) {
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        const RowStatistics own = kHoldsKeys ? streamed[j] : statistics_[i];
        scores[i][j] = isa::exp2(isa::fma(scores[i][j], factor_, -own.normaliser));
        d_weights[i][j] = scores[i][j] * (d_weights[i][j] * gain() - own.delta);
      }
    }
  }

  JAX_ATTN_DEVICE static void multiply_columns(Sums& sums, const Columns<kHead>& columns,
                                               const Operand (&weights)[kFragments]) {
#pragma unroll
    for (int word = 0; word < columns.kWords; ++word) {
#pragma unroll
      for (int i = 0; i < kFragments; ++i) sums[i].add(word, columns.transposed(word), weights[i]);
      isa::keep_order();
    }
  }

  JAX_ATTN_DEVICE void subtract_centre(Lane lane, int fragment) {
    const float sum = lane.row_sum(shared_.row_sums[fragment][isa::opaque(Lanes::thread())]);
    const auto& params = isa::argument<BackwardParams>();
    if (!params.buffers.centring || !rows_.is_live(rows_.position(lane, fragment))) return;
    const CentredRow row = centred_row(lane, fragment);
    const float excess = row.excess_after({sum});
    if (const Element* const centre = row.centre<Element>())
      gradients_.for_scores[fragment].subtract(lane, centre, params.problem.head_size, excess);
  }

  JAX_ATTN_DEVICE void store() {
    const auto& params = isa::argument<BackwardParams>();
    const Problem& problem = params.problem;
    const Lane lane = Lane::unhoisted();
    const BackwardBuffers& buffers = params.buffers;
    const int key_head = problem.key_head(task_.head);
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      if constexpr (kHoldsKeys) {
        rows_.store(lane, i, buffers.d_key, problem.key_layout(), key_head,
                    gradients_.for_scores[i], task_.scale * buffers.inverse_of(gain()));
        rows_.store(lane, i, buffers.d_value, problem.value_layout(), key_head,
                    gradients_.for_weights[i], 1.0f);
      } else {
        subtract_centre(lane, i);
        rows_.store(lane, i, buffers.d_query, problem.query_layout(), task_.head,
                    gradients_.for_scores[i],
                    buffers.query_gradient_factor(problem, task_.sequence.batch));
      }
    }
  }

  const gpu::Task& task_;
  Storage& shared_;
  const int wave_;
  const HeldRows<Tiles> rows_;
  const float factor_;  // from a score to a base-2 logit
  const float gain_;
  Pair<GlobalRows> streamed_;  // of the task's first head
  Pair<Rows<kHead>[kFragments]> held_;
  RowStatistics statistics_[kFragments];  // of held queries
  Pair<Sums> gradients_;                  // of what is held; the output's gradient has none
};

template <class Element, int kHead, class Tiles>
JAX_ATTN_DEVICE void run_backward() {
  const auto& params = isa::argument<BackwardParams>();
  using Wave = BackwardWave<Element, kHead, Tiles>;
  JAX_ATTN_LDS typename Wave::Storage shared;
  const gpu::Task task = isa::uniform(
      params.work.task<true>(params.problem, Tiles::shape(), params.order.item_of(Lanes::block())));
  if (task.exists(Tiles::kSide)) Wave(task, shared).run();
}

#define JAX_ATTN_BACKWARD(name, Element, head, Tiles)                           \
  JAX_ATTN_KERNEL(kBlockThreads, kWavesPerSimd) name##_##head(BackwardParams) { \
    run_backward<Element, head, Tiles>();                                       \
  }

JAX_ATTN_BACKWARD(query_gradient_bf16, BFloat16, 64, QueryGradientTiles)
JAX_ATTN_BACKWARD(query_gradient_bf16, BFloat16, 128, QueryGradientTiles)
JAX_ATTN_BACKWARD(query_gradient_f16, Float16, 64, QueryGradientTiles)
JAX_ATTN_BACKWARD(query_gradient_f16, Float16, 128, QueryGradientTiles)
JAX_ATTN_BACKWARD(key_gradient_bf16, BFloat16, 64, KeyGradientTiles)
JAX_ATTN_BACKWARD(key_gradient_bf16, BFloat16, 128, KeyGradientTiles)
JAX_ATTN_BACKWARD(key_gradient_f16, Float16, 64, KeyGradientTiles)
JAX_ATTN_BACKWARD(key_gradient_f16, Float16, 128, KeyGradientTiles)

}  // namespace jax_attn::gfx942
