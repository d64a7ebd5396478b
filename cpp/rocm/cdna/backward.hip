// The backward kernels: one holds queries and makes dQ, the other holds keys and makes dK and dV.
//
//   P = exp(logit - lse)    dS = P * (dP - delta)
//
// Both recompute P and dP. In return nothing is summed between blocks, so there are no atomics and
// no float32 copy of dQ, and the gradients are the same in every run.
#include "core/centring.h"
#include "rocm/cdna/backward_steps.h"
#include "rocm/cdna/held_rows.h"
#include "rocm/cdna/instances.h"
#include "rocm/cdna/lds_tile.h"
#include "rocm/cdna/params.h"
#include "rocm/cdna/softmax_gradient.h"

namespace jax_attn::cdna {

// What meets the other side in the scores, and what meets it in dP.
template <class T, class U = T>
struct Pair {
  T for_scores;   // queries, or keys
  U for_weights;  // the output's gradient, or values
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

template <class Own, Side kSide>
class BackwardWave {
 public:
  static constexpr Tiles kTiles = backward_tiles(Own::kVariant, kSide);

 private:
  static constexpr bool kHoldsKeys = kSide == Side::kKeys, kIsGeneral = Own::kVariant.is_general;
  static constexpr int kFragments = kTiles.fragments, kStreamed = kTiles.streamed;
  static constexpr int kKeyHead = Own::kKeyHead, kValueHead = Own::kValueHead;

  using Element = typename Own::Element;
  using Features = typename Own::Features;
  using Run = Runs<kStreamed>;
  using Step = typename Steps<kTiles>::Step;
  using Visible = typename HeldRows<kTiles, Features>::Visible;
  using ScoreTile = LdsTile<kStreamed, kKeyHead>;
  using WeightTile = LdsTile<kStreamed, kValueHead>;
  using Products = Pair<Accumulator[kFragments]>;

  // Without the hook, all that enters P and dS is a 16-bit number or has been made `canonical`.
  // Rounding then loses no NaN.
  static constexpr NaNs kNaNs = kIsGeneral ? NaNs::kKept : NaNs::kMayBeLost;

  // Streamed fragments that go into the gradients at once.
  static constexpr int kDepth = ScoreTile::template Sums<Element>::kFragments;

  // A wave's copy takes the statistics of so many queries.
  static constexpr int kCopiedRows = kWaveLanes * sizeof(uint32_t) / sizeof(RowStatistics);
  static constexpr int kCopyingWaves = ceil_div(kStreamed, kCopiedRows);

  struct Stage {
    Pair<ScoreTile, WeightTile> tiles;
    alignas(Chunk) RowStatistics statistics[kCopyingWaves * kCopiedRows];  // of streamed queries
  };

  // A held query's RowSums, over one lane's keys. The registers have no room for them.
  enum RowSum { kOfScoreGradients, kLostToSlope, kOfSlopes };
  using LaneSums = float[kFragments][kBlockThreads];

  // Which scores of a step count.
  struct Bits {
    bool needs_mask;
    Visible visible;
    Visible kept;  // by dropout
  };

 public:
  struct Storage {
    alignas(Chunk) std::byte stages[2][sizeof(Stage)];
    [[no_unique_address]] OnlyIf<!kHoldsKeys, LaneSums[kIsGeneral ? 3 : 1]> row_sums;
  };

  JAX_ATTN_DEVICE BackwardWave(const gpu::Task& task, Storage& shared)
      : task_(task),
        shared_(shared),
        wave_(Lanes::warp()),
        rows_(task.sequence, task.first_row, wave_),
        factor_(isa::uniform(canonical(task.scale * kLog2E))),
        gain_(kept(isa::argument<BackwardParams>().buffers.gain(task.sequence.batch))) {}

  JAX_ATTN_DEVICE void run() {
    load_held();
    if constexpr (!kHoldsKeys) make_statistics();
    if (task_.steps > 0) differentiate();
    store();
  }

 private:
  // In a scalar register, unless the score hook needs those more than the vector ones.
  JAX_ATTN_DEVICE static float kept(float value) {
    if constexpr (!kIsGeneral || !kHoldsKeys) return isa::uniform(value);
    return __builtin_bit_cast(float, isa::opaque(__builtin_bit_cast(int, value)));
  }

  JAX_ATTN_DEVICE float gain() const { return std::is_same_v<Element, Float16> ? gain_ : 1.0f; }

  template <int kHead>
  JAX_ATTN_DEVICE Rows<kHead> load(Input input, int fragment) const {
    return rows_.template load<Element, kHead>(Lane::own(), fragment, input.data, input.layout,
                                               input.head);
  }

  JAX_ATTN_DEVICE void load_held() {
    const auto& params = isa::argument<BackwardParams>();
    const Pair<Input> inputs = inputs_of(params, kSide, task_.head);
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      held_.for_scores[i] = load<kKeyHead>(inputs.for_scores, i);
      held_.for_weights[i] = load<kValueHead>(inputs.for_weights, i);
    }
  }

  // Stored for the kernel that holds keys, which runs next.
  JAX_ATTN_DEVICE void make_statistics() {
    const auto& params = isa::argument<BackwardParams>();
    const Problem& problem = params.problem;
    const Lane lane = Lane::own();
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
#pragma unroll
      for (LaneSums& sums : shared_.row_sums) sums[i][Lanes::thread()] = 0.0f;
      const auto out = load<kValueHead>({params.buffers.out, problem.out_layout(), task_.head}, i);
      const float dot = out.template dot<Element>(lane, held_.for_weights[i]);
      if (!rows_.is_in_array(rows_.position(lane, i))) continue;
      const int64_t row = problem.row_offset(task_.sequence, task_.head) + rows_.position(lane, i);
      const auto own = RowStatistics::before_dot(params.buffers, row).with_dot(dot, gain());
      statistics_[i] = {canonical(own.normaliser), canonical(own.delta)};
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

  JAX_ATTN_DEVICE float* row_sums() const {
    if constexpr (!kHoldsKeys) return shared_.row_sums[0][0];
    return nullptr;
  }

  JAX_ATTN_DEVICE void differentiate() {
    streamed_ = streamed_rows();
    Steps<kTiles> steps(task_);
    Step step = steps.take();
    start_load(*stage(task_.steps), step);
    JAX_ATTN_NO_UNROLL
    for (int left = task_.steps; left > 0; --left) {
      isa::finish_loads();
      isa::barrier();
      step = run_step(stage(left), stage(left - 1), row_sums(), step, steps, left == 1);
    }
  }

  // Without `restrict` the compiler would wait for the next tile before it reads this one.
  JAX_ATTN_DEVICE Step run_step(const Stage* __restrict own, Stage* __restrict free,
                                float* __restrict row_sums, Step step, Steps<kTiles>& steps,
                                bool is_last) {
    const Problem& problem = isa::argument<BackwardParams>().problem;
    const bool is_seen = rows_.see_any_of(step);
    Bits bits{!rows_.see_all_of(step), ~0u, ~0u};
    if (bits.needs_mask && is_seen) bits.visible = rows_.visible(problem, step.head, step);
    if (is_seen) bits.kept = rows_.kept_by_dropout(problem, step.head, step);
    Step next = step;
    if (!is_last) start_load(*free, next = steps.take());
    if (!is_seen) return next;
    const Lane lane = Lane::unhoisted();
#pragma unroll
    for (int first = 0; first < Run::kFragments; first += kDepth)
      absorb(lane, *own, row_sums + isa::opaque(Lanes::thread()), step, first, bits);
    return next;
  }

  JAX_ATTN_DEVICE Pair<GlobalRows> streamed_rows() const {
    const auto rows_of = [&](Input input) {
      return isa::uniform(
          GlobalRows::of(input.data, input.layout, task_.sequence, other(kSide), input.head));
    };
    const Pair<Input> inputs = inputs_of(isa::argument<BackwardParams>(), other(kSide), task_.head);
    return {rows_of(inputs.for_scores), rows_of(inputs.for_weights)};
  }

  JAX_ATTN_DEVICE void start_load(Stage& stage, Step step) const {
    // The fullest kernels have no registers in which to keep the copies' offsets.
    constexpr bool kIsFull = kKeyHead == 128 && (kFragments == 3 || kStreamed == 64);
    const uint32_t thread = kIsFull ? isa::opaque(Lanes::thread()) : Lanes::thread();
    const auto start = [&](auto& tile, GlobalRows rows) {
      if constexpr (kHoldsKeys) rows = rows.heads_on(step.head - task_.head);
      tile.template start_load<kBlockWaves>(rows.tile(step.first, kStreamed), wave_,
                                            thread % kWaveLanes);
    };
    // The score hook needs the scalar registers that would keep these.
    const Pair<GlobalRows> streamed = kIsGeneral && kHoldsKeys ? streamed_rows() : streamed_;
    start(stage.tiles.for_scores, streamed.for_scores);
    start(stage.tiles.for_weights, streamed.for_weights);
    if (kHoldsKeys && wave_ < kCopyingWaves) start_statistics(stage, step);
  }

  JAX_ATTN_DEVICE void start_statistics(Stage& stage, Step step) const {
    const auto& params = isa::argument<BackwardParams>();
    constexpr int kRowBytes = sizeof(RowStatistics);
    const int absent = greater(-step.first, 0);
    const int64_t row = params.problem.row_offset(task_.sequence, step.head) + step.first + absent;
    isa::start_copy(reinterpret_cast<uint32_t*>(stage.statistics) + wave_ * kWaveLanes,
                    isa::make_buffer(params.statistics + row, (kStreamed - absent) * kRowBytes),
                    isa::opaque(Lanes::thread()) * sizeof(float) - absent * kRowBytes);
  }

  // Of `kDepth` streamed fragments from the `first`.
  JAX_ATTN_DEVICE void absorb(Lane lane, const Stage& stage, float* row_sums, Step step, int first,
                              const Bits& bits) {
    Pair<Operand[kFragments][kDepth]> rounded;
#pragma unroll
    for (int fragment = first; fragment < first + kDepth; ++fragment) {
      Products products = {};
      multiply_rows(products, lane, stage, fragment);
      const RowStatistics* const streamed = stage.statistics + Run::first(lane.quarter, fragment);
      if constexpr (kIsGeneral) {
        through_hook(products, streamed, row_sums, step, fragment, bits);
      } else {
        through_softmax(products, streamed, fragment, bits);
      }
      const auto& [weights, d_scores] = products;
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        rounded.for_scores[i][fragment - first] = to_operand<Element, kNaNs>(d_scores[i]);
        rounded.for_weights[i][fragment - first] = to_operand<Element, kNaNs>(weights[i]);
        add(row_sums, kOfScoreGradients, i,
            sum_of<Element>(rounded.for_scores[i][fragment - first]));
      }
      isa::keep_order();
    }

    multiply_columns(gradients_.for_scores, stage.tiles.for_scores, lane, first,
                     rounded.for_scores);
    if constexpr (kHoldsKeys) {
      multiply_columns(gradients_.for_weights, stage.tiles.for_weights, lane, first,
                       rounded.for_weights);
    }
  }

  // `row_sums` is the lane's first.
  JAX_ATTN_DEVICE static void add(float* row_sums, RowSum which, int fragment, float term) {
    if constexpr (!kHoldsKeys) row_sums[(which * kFragments + fragment) * kBlockThreads] += term;
  }

  // The scores and dP, whose chunks take turns. Each is loaded while the other is multiplied.
  JAX_ATTN_DEVICE void multiply_rows(Products& sums, Lane lane, const Stage& stage,
                                     int fragment) const {
    constexpr int kChunks = Rows<kKeyHead>::kChunks, kValueChunks = Rows<kValueHead>::kChunks;
    const auto multiply = [](auto& own_sums, Chunk streamed, const auto& held, int chunk) {
      isa::keep_order();
#pragma unroll
      for (int i = 0; i < kFragments; ++i)
        add_scores<Element>(own_sums[i], streamed, held[i].chunks[chunk]);
      isa::keep_order();
    };
    Pair<Chunk> streamed;
    streamed.for_scores = stage.tiles.for_scores.row_chunk(lane, fragment, 0);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const bool has_both = chunk < kValueChunks;
      if (has_both) streamed.for_weights = stage.tiles.for_weights.row_chunk(lane, fragment, chunk);
      multiply(sums.for_scores, streamed.for_scores, held_.for_scores, chunk);
      if (chunk + 1 < kChunks)
        streamed.for_scores = stage.tiles.for_scores.row_chunk(lane, fragment, chunk + 1);
      if (has_both) multiply(sums.for_weights, streamed.for_weights, held_.for_weights, chunk);
    }
  }

  // Turns the scores into P, and dP into dS.
  JAX_ATTN_DEVICE void through_softmax(Products& products, const RowStatistics* streamed,
                                       int fragment, const Bits& bits) const {
    auto& [scores, d_weights] = products;
#pragma unroll
    for (int j = 0; j < kLaneElements; ++j) {
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        const RowStatistics own = kHoldsKeys ? streamed[j] : statistics_[i];
        scores[i][j] = isa::exp2(isa::fma(scores[i][j], factor_, -own.normaliser));
        d_weights[i][j] = scores[i][j] * (d_weights[i][j] * gain() - own.delta);
      }
    }
    if (bits.needs_mask) [[unlikely]] {
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        replace_hidden(scores[i], bits.visible[i], fragment, 0.0f);
        replace_hidden(d_weights[i], bits.visible[i], fragment, 0.0f);
      }
    }
  }

  // The same with a soft cap, a bias or dropout.
  JAX_ATTN_DEVICE void through_hook(Products& products, const RowStatistics* streamed,
                                    float* row_sums, Step step, int fragment,
                                    const Bits& bits) const {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      const auto& params = isa::argument<BackwardParams>();
      const auto own = SoftmaxGradient::of<Features>(
          rows_.run(params.problem, step.head, Lane::unhoisted(), i, step, fragment),
          params.buffers, task_.scale, gain(), products.for_scores[i], products.for_weights[i],
          [&](int j) { return kHoldsKeys ? streamed[j] : statistics_[i]; },
          bits.visible[i] >> fragment * kLaneElements, bits.kept[i] >> fragment * kLaneElements);
      products.for_scores[i] = own.weights, products.for_weights[i] = own.d_scores;
      if (ScoreHook<Features>::is_nonlinear(params.problem)) {
        add(row_sums, kLostToSlope, i, own.slope_sums.lost);
        add(row_sums, kOfSlopes, i, own.slope_sums.slope);
      }
      isa::keep_order();
    }
  }

  template <class Sums, class Tile>
  JAX_ATTN_DEVICE static void multiply_columns(Sums (&sums)[kFragments], const Tile& tile,
                                               Lane lane, int fragment,
                                               const Operand (&weights)[kFragments][kDepth]) {
    tile.template for_each_transposed<Sums>(lane, fragment, [&](int index, Chunk transposed) {
#pragma unroll
      for (int i = 0; i < kFragments; ++i) sums[i].add(index, transposed, weights[i]);
    });
  }

  JAX_ATTN_DEVICE void subtract_centre(Lane lane, int fragment) {
    const auto total = [&](RowSum which) {
      return lane.row_sum(shared_.row_sums[which][fragment][isa::opaque(Lanes::thread())]);
    };
    RowSums sums{total(kOfScoreGradients)};
    if constexpr (kIsGeneral) sums.slopes = {total(kLostToSlope), total(kOfSlopes)};
    const auto& params = isa::argument<BackwardParams>();
    if (!params.buffers.centring || !rows_.is_live(rows_.position(lane, fragment))) return;
    const CentredRow row = centred_row(lane, fragment);
    const float excess = row.excess_after(sums);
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
                    gradients_.for_weights[i], kIsGeneral ? problem.dropout.gain : 1.0f);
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
  const HeldRows<kTiles, Features> rows_;
  const float factor_;  // from a score to a base-2 logit
  const float gain_;
  Pair<GlobalRows> streamed_;  // of the task's first head
  Pair<Rows<kKeyHead>[kFragments], Rows<kValueHead>[kFragments]> held_;
  RowStatistics statistics_[kFragments];  // of held queries

  // Of what is held. The output's gradient has none.
  Pair<typename ScoreTile::template Sums<Element>[kFragments],
       typename WeightTile::template Sums<Element>[kFragments]>
      gradients_;
};

template <class Wave>
JAX_ATTN_DEVICE void run_backward() {
  const auto& params = isa::argument<BackwardParams>();
  JAX_ATTN_LDS typename Wave::Storage shared;
  const int item = params.order.item_of(params.work.schedule, Lanes::block());
  const gpu::Task task =
      isa::uniform(params.work.task<true>(params.problem, shape_of<Wave::kTiles>(), item));
  if (task.exists(Wave::kTiles.side)) Wave(task, shared).run();
}

#define JAX_ATTN_BACKWARD(suffix, ...)                                                    \
  JAX_ATTN_KERNEL(kBlockThreads, kWavesPerSimd) query_gradient_##suffix(BackwardParams) { \
    run_backward<BackwardWave<__VA_ARGS__, Side::kQueries>>();                            \
  }                                                                                       \
  JAX_ATTN_KERNEL(kBlockThreads, kWavesPerSimd) key_gradient_##suffix(BackwardParams) {   \
    run_backward<BackwardWave<__VA_ARGS__, Side::kKeys>>();                               \
  }

JAX_ATTN_FOR_INSTANCES(JAX_ATTN_BACKWARD)

}  // namespace jax_attn::cdna
