// The forward kernel.
//
// Each SIMD has one wave of the leading group and one of the trailing group, half a step apart.
// While one multiplies (P V, then the next K Q), the other does its softmax and issues loads:
//
//   leading    | K Q 0 | softmax 0 | P V 0, K Q 1 | softmax 1    | P V 1, K Q 2 |
//   trailing   |       | K Q 0     | softmax 0    | P V 0, K Q 1 | softmax 1    |
//
// The leading group loads tile n + 1 of the keys during its softmax n, when nobody reads that
// buffer.
#include "rocm/gfx942/held_rows.h"
#include "rocm/gfx942/lds_tile.h"
#include "rocm/gfx942/online_softmax.h"
#include "rocm/gfx942/params.h"

namespace jax_attn::gfx942 {

template <class Element, int kHead, Rounding kRounding>
class ForwardWave {
  static constexpr int kKeys = ForwardTiles::kStreamed, kKeyFragments = kKeys / kFragment;
  static constexpr int kFragments = ForwardTiles::kFragments;
  static constexpr int kChunks = Rows<kHead>::kChunks, kWords = Columns<kHead>::kWords;
  static constexpr int kGroupWaves = kBlockWaves / 2;

  // The registers have no room for the last fragment of large queries, which waits in LDS.
  static constexpr bool kParksQueries = kHead == kLargeHead;

  // Of each product. A round takes one chunk of keys or values, and six matrix instructions.
  static constexpr int kRounds = kKeyFragments * kWords;

  // Chunks that are loaded ahead of their products: from LDS, and through L1.
  static constexpr int kKeysAhead = 2, kValuesAhead = 6;

  using KeyTile = LdsTile<kKeys, kHead>;
  using Scores = Accumulator[kFragments][kKeyFragments];
  using Weights = Operand[kFragments][kKeyFragments];
  using Values = Chunk[kRounds];

  // The groups of one step. Those that lie before the sequence load as zeros.
  class ValueTile {
    static constexpr int kGroups = kKeys / kLaneElements, kGroupBytes = sizeof(ValueGroup<kHead>);

   public:
    JAX_ATTN_DEVICE ValueTile(const ValueGroup<kHead>* groups, int first_key)
        : first_group_(ValueGroups::Numbering::from(first_key)),
          buffer_(isa::make_buffer(groups + first_group_, kGroups * kGroupBytes)) {}

    JAX_ATTN_DEVICE Chunk load(int round) const {
      const Lane lane = Lane::own();
      const int fragment = round / kWords, word = round % kWords;
      const int first = Runs<kKeys>::first(lane.quarter) / kLaneElements;
      const uint32_t own = first * kGroupBytes + lane.row * sizeof(Chunk);
      return isa::load<4>(buffer_,
                          (first >= -first_group_ - fragment ? own : GlobalTile::kNowhere) +
                              fragment * kGroupBytes + word * kFragment * sizeof(Chunk));
    }

   private:
    int first_group_;
    isa::Buffer buffer_;
  };

 public:
  struct Storage {
    KeyTile keys[2];
    Chunk queries[kParksQueries ? kBlockWaves : 1][kChunks][kWaveLanes];
  };

  JAX_ATTN_DEVICE ForwardWave(const gpu::Task& task, Storage& shared)
      : task_(task),
        shared_(shared),
        wave_(Lanes::warp()),
        rows_(task, wave_),
        factor_(isa::uniform(LogitScale::from(task.scale).magnitude * kLog2E)) {}

  JAX_ATTN_DEVICE void run() {
    if (task_.steps > 0) attend();
    store();
  }

 private:
  JAX_ATTN_DEVICE bool leads() const { return wave_ < kGroupWaves; }

  JAX_ATTN_DEVICE void attend() {
    const auto& params = isa::argument<ForwardParams>();
    const Problem& problem = params.problem;
    const int key_head = problem.key_head(task_.head);
    keys_ = GlobalRows::of(params.buffers.key, problem.key_layout(), task_.sequence, Side::kKeys,
                           key_head);
    values_ = params.values.first_of<const ValueGroup<kHead>>(problem, task_.sequence, task_.place,
                                                              key_head);
    gpu::TileStream stream = params.work.stream<true>(task_, ForwardTiles::shape(), task_.head);

    start_keys(stream);
    load_queries();
    end_softmax_phase();
    if (!leads()) isa::barrier();
    read_first_operands();

    JAX_ATTN_NO_UNROLL
    while (steps_left_ > 0) {
      if (rows_.see_any_of(step_)) {
        absorb(stream);
      } else {
        pass_over(stream);
      }
    }
    if (leads()) isa::barrier();
  }

  JAX_ATTN_DEVICE void absorb(gpu::TileStream& stream) {
    Scores scores = {};
    multiply_keys(scores);
    end_matrix_phase();

    if (!rows_.see_all_of(step_)) hide(scores);
    const ValueTile value_tile(values_, step_.first);
    if (--steps_left_ > 0) start_keys(stream);
    Values values;
    Weights weights;
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      // Only by the last fragment have enough scores given up their registers.
#pragma unroll
      for (int j = 0; j < kValuesAhead && i == kFragments - 1; ++j) values[j] = value_tile.load(j);
      softmax_[i].template absorb<kRounding>(scores[i], factor_, weights[i]);
    }
    end_softmax_phase();

    multiply_values(weights, values, value_tile);
  }

  // The other waves still need this one's loads and barriers.
  JAX_ATTN_DEVICE void pass_over(gpu::TileStream& stream) {
    end_matrix_phase();
    if (--steps_left_ > 0) start_keys(stream);
    end_softmax_phase();
    read_first_operands();
  }

  JAX_ATTN_DEVICE KeyTile& key_tile() const { return shared_.keys[steps_left_ & 1]; }

  JAX_ATTN_DEVICE void start_keys(gpu::TileStream& stream) {
    step_ = isa::uniform(stream.take_last());
    if (leads()) key_tile().template start_load<kGroupWaves>(keys_.tile(step_.first, kKeys), wave_);
  }

  JAX_ATTN_DEVICE static void end_matrix_phase() {
    isa::keep_order();
    isa::set_priority<0>();
    isa::barrier();
    isa::keep_order();
  }

  JAX_ATTN_DEVICE static void end_softmax_phase() {
    isa::keep_order();
    isa::finish_loads();
    isa::barrier();
    isa::set_priority<1>();
    isa::keep_order();
  }

  // The scale's sign goes into them, so that the softmax sees a positive one.
  JAX_ATTN_DEVICE void load_queries() {
    const auto& params = isa::argument<ForwardParams>();
    const Layout layout = params.problem.query_layout();
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      queries_[i] =
          rows_.load<Element, kHead>(Lane::own(), i, params.buffers.query, layout, task_.head);
      queries_[i] = queries_[i].times(LogitScale::from(task_.scale).sign);
    }
#pragma unroll
    for (int i = 0; i < kChunks && kParksQueries; ++i)
      parked(i) = queries_[kFragments - 1].chunks[i];
  }

  JAX_ATTN_DEVICE Chunk& parked(int chunk) const {
    return shared_.queries[wave_][chunk][Lanes::lane()];
  }

  JAX_ATTN_DEVICE void read_operands(int round) {
    const int chunk = round / kKeyFragments, fragment = round % kKeyFragments;
    key_chunks_[round] = key_tile().row_chunk(Lane::own(), fragment, chunk);
    if (kParksQueries && fragment == 0) queries_[kFragments - 1].chunks[chunk] = parked(chunk);
  }

  JAX_ATTN_DEVICE void read_first_operands() {
#pragma unroll
    for (int round = 0; round < kKeysAhead; ++round) read_operands(round);
  }

  JAX_ATTN_DEVICE void multiply_keys(Scores& scores) {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (round + kKeysAhead < kRounds) read_operands(round + kKeysAhead);
      isa::keep_order();
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        add_scores<Element>(scores[i][round % kKeyFragments], key_chunks_[round],
                            queries_[i].chunks[round / kKeyFragments]);
      }
      isa::keep_order();
    }
  }

  JAX_ATTN_DEVICE void hide(Scores& scores) const {
    const auto& params = isa::argument<ForwardParams>();
    const auto visible = rows_.visible(params.problem, task_.head, step_);
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
#pragma unroll
      for (int j = 0; j < kKeyFragments; ++j)
        replace_hidden(scores[i][j], visible[i], j, -kInfinity);
    }
  }

  JAX_ATTN_DEVICE void multiply_values(const Weights& weights, Values& values, ValueTile tile) {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (round + kValuesAhead < kRounds)
        values[round + kValuesAhead] = tile.load(round + kValuesAhead);
      if (round == kRounds - kKeysAhead) read_first_operands();
      isa::keep_order();
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        softmax_[i].out.add(round % kWords, values[round], weights[i][round / kWords]);
      }
      isa::keep_order();
    }
  }

  JAX_ATTN_DEVICE void store() const {
    const auto& params = isa::argument<ForwardParams>();
    const Problem& problem = params.problem;
    const Lane lane = Lane::unhoisted();
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      const int query = rows_.position(lane, i);
      if (task_.is_part()) {
        const int row = task_.first_partial_row + query - task_.first_row;
        softmax_[i].store_part(lane, problem, params.partials, row, rows_.is_in_array(query));
      } else {
        const ResultRow row{task_.sequence.batch, task_.sequence.queries.begin + query, task_.head};
        softmax_[i].store_result(lane, problem, params.buffers, row, rows_.is_in_array(query),
                                 kRounding);
      }
    }
  }

  const gpu::Task& task_;
  Storage& shared_;
  const int wave_;
  const HeldRows<ForwardTiles> rows_;
  const float factor_;  // from a score to a base-2 logit
  GlobalRows keys_;
  const ValueGroup<kHead>* values_;
  int steps_left_ = task_.steps;
  gpu::Step step_;  // whose keys were loaded last
  Chunk key_chunks_[kRounds];
  Rows<kHead> queries_[kFragments];
  OnlineSoftmax<Element, kHead> softmax_[kFragments];
};

template <class Wave>
JAX_ATTN_DEVICE void run_forward() {
  const auto& params = isa::argument<ForwardParams>();
  JAX_ATTN_LDS typename Wave::Storage shared;
  const gpu::Task task = isa::uniform(params.work.task_or_part<true>(
      params.problem, ForwardTiles::shape(), params.order.item_of(Lanes::block())));
  if (task.exists(Side::kQueries)) Wave(task, shared).run();
}

#define JAX_ATTN_FORWARD(name, Element, head, rounding)                        \
  JAX_ATTN_KERNEL(kBlockThreads, kWavesPerSimd) name##_##head(ForwardParams) { \
    run_forward<ForwardWave<Element, head, Rounding::rounding>>();             \
  }

JAX_ATTN_FORWARD(forward_rtne_bf16, BFloat16, 128, kNearestEven)
JAX_ATTN_FORWARD(forward_rtna_bf16, BFloat16, 128, kNearestAway)
JAX_ATTN_FORWARD(forward_rtz_bf16, BFloat16, 128, kTowardZero)
JAX_ATTN_FORWARD(forward_rtne_f16, Float16, 128, kNearestEven)
JAX_ATTN_FORWARD(forward_rtne_bf16, BFloat16, 64, kNearestEven)
JAX_ATTN_FORWARD(forward_rtna_bf16, BFloat16, 64, kNearestAway)
JAX_ATTN_FORWARD(forward_rtz_bf16, BFloat16, 64, kTowardZero)
JAX_ATTN_FORWARD(forward_rtne_f16, Float16, 64, kNearestEven)

}  // namespace jax_attn::gfx942
