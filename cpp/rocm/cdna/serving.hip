// The serving kernel: ragged batches, pages of any size, and quantised and latent caches.
//
// A block claims tasks from the plan (gpu/serving_plan.h). All its waves load the keys and values,
// a step ahead, and those that have rows multiply. In decoding that is one, which keeps up with
// memory.
#include "gpu/serving_queue.h"
#include "rocm/cdna/cache_reader.h"
#include "rocm/cdna/instances.h"
#include "rocm/cdna/online_softmax.h"
#include "rocm/cdna/score_run.h"

namespace jax_attn::cdna {

template <class Own>
class ServingWave {
  static constexpr ServingTiles kTiles = serving_tiles(Own::kVariant.heads);
  static constexpr int kKeys = kTiles.keys, kFragments = kTiles.fragments;

  using Element = typename Own::Element;
  using Hook = ScoreHook<Serving>;
  using Run = Runs<kKeys>;
  using Reader = CacheReader<Own>;
  using Queries = Rows<Own::kKeyHead>;
  using Scores = Accumulator[Run::kFragments];

 public:
  using Storage = typename Reader::Storage;

  JAX_ATTN_DEVICE ServingWave(const ServingTask& task, Storage& shared)
      : task_(task), shared_(shared), wave_(Lanes::warp()) {}

  JAX_ATTN_DEVICE void run() {
    if (!task_.keys.empty()) attend();
    store();
  }

 private:
  using Sums = typename Reader::Tile::template Sums<Element, Own::kValueHead>;
  using Weights = Operand[kFragments][Run::kFragments];

  // Fragments are dealt out to the waves in turn, so that few rows occupy many.
  JAX_ATTN_DEVICE int first_row(int fragment) const {
    return (fragment * kServingWaves + wave_) * kFragment;
  }
  JAX_ATTN_DEVICE bool has_rows(int fragment) const {
    return first_row(fragment) < task_.rows.size();
  }

  // Rows past the task's repeat its last.
  JAX_ATTN_DEVICE ResultRow result_row(Lane lane, int fragment) const {
    const int row = lesser(task_.rows.begin + first_row(fragment) + lane.row, task_.rows.end - 1);
    return task_.request.result(serving_params().problem, task_.key_head, row);
  }

  // The scale's sign goes into the queries, so that the softmax sees a positive factor.
  JAX_ATTN_DEVICE LogitScale scale() const {
    return LogitScale::from(serving_params().problem.scale(task_.request.entry));
  }

  JAX_ATTN_DEVICE void attend() {
    const Interval tiles = aligned_tiles(task_.keys, kKeys);
    const Interval unmasked = isa::uniform(task_.unmasked(serving_params().problem));
    magnitude_ = scale().magnitude;
    Reader reader(task_);
    reader.look_up(tiles.begin * kKeys);
    load_queries();
    JAX_ATTN_NO_UNROLL
    for (int tile = tiles.begin - 1; tile < tiles.end; ++tile) {
      const bool has_begun = tile >= tiles.begin;
      const bool has_next = tile + 1 < tiles.end;
      if (has_begun) isa::barrier(), reader.store_keys(shared_);
      if (has_next) reader.start_keys();
      Weights weights;
      if (has_begun) {
        isa::barrier();
        const Interval keys = Interval::of_size(tile * kKeys, kKeys);
        with_live_fragments(
            [&](auto live) { weigh<live>(keys, !unmasked.contains(keys), weights); });
      }
      if constexpr (!Reader::kSharesTile) {
        if (has_begun) isa::barrier(), reader.store_values(shared_), isa::barrier();
        if (has_next) reader.start_values();
      }
      if (has_next) reader.look_up((tile + 2) * kKeys);
      if (has_begun) with_live_fragments([&](auto live) { multiply_values<live>(weights); });
    }
  }

  // Calls `visit` with the number of fragments that have rows, as a constant, unless that is 0.
  template <class Visit>
  JAX_ATTN_DEVICE void with_live_fragments(Visit visit) const {
    static_assert(kFragments <= 2);
    if (kFragments == 2 && has_rows(1)) {
      visit(std::integral_constant<int, kFragments>{});
    } else if (has_rows(0)) {
      visit(std::integral_constant<int, 1>{});
    }
  }

  JAX_ATTN_DEVICE void load_queries() {
    const auto& params = serving_params();
    const Lane lane = Lane::unhoisted();
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      const ResultRow row = result_row(lane, i);
      const Element* const own =
          static_cast<const Element*>(params.buffers.query) +
          params.problem.query_layout().offset(row.batch, row.query, row.head);
      queries_[i] =
          Queries::load(lane, own, has_rows(i) ? params.problem.head_size : 0).times(scale().sign);
    }
  }

  template <int kLive>
  JAX_ATTN_DEVICE void weigh(Interval keys, bool needs_mask, Weights& weights) {
    const Lane lane = Lane::unhoisted();
    Scores scores[kLive] = {};
    multiply_keys(lane, scores);
#pragma unroll
    for (int i = 0; i < kLive; ++i) {
      Scores factors;
      apply_key_factors(lane, scores[i], factors);
      make_logits(i, scores[i], keys, needs_mask);
      softmax_[i].template absorb<Rounding::kNearestEven>(
          scores[i], to_logit() * kLog2E, weights[i], Reader::kSharesTile ? factors : nullptr);
    }
  }

  template <int kLive>
  JAX_ATTN_DEVICE void multiply_values(const Weights& weights) {
    const Lane lane = Lane::unhoisted();
#pragma unroll
    for (int first = 0; first < Run::kFragments; first += Sums::kFragments) {
      shared_.tile.template for_each_transposed<Sums>(lane, first, [&](int index, Chunk values) {
#pragma unroll
        for (int i = 0; i < kLive; ++i) softmax_[i].out.add(index, values, weights[i] + first);
      });
    }
    isa::finish_products();
  }

  template <int kLive>
  JAX_ATTN_DEVICE void multiply_keys(Lane lane, Scores (&scores)[kLive]) const {
    constexpr int kRounds = Run::kFragments * Queries::kChunks, kAhead = 3;
    Chunk keys[kRounds];
#pragma unroll
    for (int round = -kAhead; round < kRounds; ++round) {
      if (const int next = round + kAhead; next < kRounds)
        keys[next] = shared_.tile.row_chunk(lane, next % Run::kFragments, next / Run::kFragments);
      isa::keep_order();
#pragma unroll
      for (int i = 0; i < kLive && round >= 0; ++i) {
        add_scores<Element>(scores[i][round % Run::kFragments], keys[round],
                            queries_[i].chunks[round / Run::kFragments]);
      }
      isa::keep_order();
    }
  }

  JAX_ATTN_DEVICE void apply_key_factors(Lane lane, Scores& scores, Scores& factors) const {
#pragma unroll
    for (Accumulator& factor : factors) factor = 1.0f;
    if (!Reader::has_key_factors()) return;
    const auto* const own =
        reinterpret_cast<const Accumulator*>(shared_.key_factors + Run::first(lane.quarter));
#pragma unroll
    for (int j = 0; j < Run::kFragments; ++j) scores[j] *= factors[j] = own[j];
  }

  // One row against a lane's run of keys, as a Tile of the score hook's masks.
  struct Drafts {
    const Problem& problem;
    const Request& request;
    int query;
    int first;

    JAX_ATTN_DEVICE void keep_drafted(uint32_t& visible) const {
      const uint8_t* const sees = problem.draft.row(request.sequence, query);
      JAX_ATTN_NO_UNROLL
      for (int i = 0; i < Run::kSize; ++i) {
        const int drafted = first + i - request.first_drafted;
        if (drafted >= 0 && visible >> i & 1 && !sees[drafted]) visible ^= 1u << i;
      }
    }
  };

  JAX_ATTN_DEVICE void make_logits(int fragment, Scores& scores, Interval keys,
                                   bool needs_mask) const {
    const Problem& problem = serving_params().problem;
    const Request& request = task_.request;
    const Lane lane = Lane::unhoisted();
    const ResultRow row = result_row(lane, fragment);
    const int query = row.query - request.first_query,
              first = keys.begin + Run::first(lane.quarter);
    const Sequence sequence{request.sequence, {}, {}, request.band};
    Hook::score(ScoreRun<Side::kQueries>{problem, sequence, row.head, query, first, keys}, scores,
                magnitude_);
    if (!needs_mask) return;
    uint32_t visible = bits_in<Run::kSize>(request.band.seen_by(query).relative_to(first));
    if (keys.end > request.first_drafted)
      Hook::visible(Drafts{problem, request, query, first}, visible);
#pragma unroll
    for (int j = 0; j < Run::kFragments; ++j) replace_hidden(scores[j], visible, j, -kInfinity);
  }

  JAX_ATTN_DEVICE float to_logit() const {
    return Hook::factor(serving_params().problem, magnitude_);
  }

  JAX_ATTN_DEVICE void store() const {
    const auto& params = serving_params();
    const Lane lane = Lane::unhoisted();
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      const int row = first_row(i) + lane.row;
      const bool exists = row < task_.rows.size();
      if (task_.is_part()) {
        softmax_[i].store_part(lane, to_logit(), params.problem, params.partials,
                               task_.first_partial_row + row * task_.parts, exists);
      } else {
        softmax_[i].store_result(lane, to_logit(), params.problem, params.buffers,
                                 result_row(lane, i), exists, Rounding::kNearestEven);
      }
    }
  }

  const ServingTask& task_;
  Storage& shared_;
  const int wave_;
  float magnitude_ = 1.0f;  // of the scale
  Queries queries_[kFragments];
  OnlineSoftmax<Sums, Serving> softmax_[kFragments];
};

template <class Wave>
JAX_ATTN_DEVICE void run_serving() {
  using Ticket = serving::TicketOf<Lanes>;
  JAX_ATTN_LDS typename Wave::Storage shared;
  JAX_ATTN_LDS Ticket claimed;
  JAX_ATTN_NO_UNROLL
  for (;;) {
    if (Lanes::thread() == 0) claimed = Ticket::claim(serving_params(), Lanes::block());
    isa::barrier();
    const Ticket ticket = isa::uniform(claimed);
    isa::barrier();
    if (!ticket) return;
    ServingTask task;
    ticket.find(serving_params()).make_task(serving_params(), task);
    task = isa::uniform(task);
    Wave(task, shared).run();
  }
}

#define JAX_ATTN_SERVING(suffix, ...)                                                            \
  JAX_ATTN_KERNEL(kServingThreads, (serving_tiles(__VA_ARGS__::kVariant.heads).resident_blocks)) \
  serving_##suffix(serving::Params) { run_serving<ServingWave<__VA_ARGS__>>(); }

JAX_ATTN_FOR_HEADS(JAX_ATTN_SERVING, , Serving)
JAX_ATTN_FOR_DTYPES(JAX_ATTN_SERVING, 576, , Serving)

}  // namespace jax_attn::cdna
