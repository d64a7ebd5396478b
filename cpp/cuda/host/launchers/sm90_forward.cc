// Chooses among the variants of the Hopper forward kernel, and launches one.

#include <algorithm>
#include <cmath>
#include <type_traits>

#include "cuda/device/sm90/forward/config.h"
#include "cuda/host/launchers/launchers.h"
#include "cuda/host/launchers/passes.h"
#include "cuda/host/launchers/variants.h"

namespace jax_attn::cuda {

namespace {

using namespace sm90;

// The heads of a block must share their keys, and TMA cannot repeat a row of the bias.
template <class Tiles>
bool fits(const Problem& problem) {
  return holds<Tiles>(problem) && problem.group_size() % Tiles::kBlockHeads == 0 &&
         (!Tiles::kStagesBias ||
          (problem.has_aligned_bias() && problem.bias.shape.rows == problem.queries));
}

// The rows, real or not, that the busiest multiprocessor computes. Tiles decide the last bits, so a
// reproducible call counts those of one head, whatever the batch.
int64_t rows_in_series(const Problem& problem, int query_tile, const Device& device,
                       int block_heads = 1) {
  const int64_t tiles = TileSlots{problem, Side::kQueries, query_tile}.live_count();
  if (problem.reproducible) return tiles * query_tile;
  const int64_t items = tiles * all_heads(problem) / block_heads;
  return ceil_div(items, int64_t{device.multiprocessors}) * query_tile * block_heads;
}

bool suits_three_consumers(const Problem& problem, const Device& device) {
  return rows_in_series(problem, 3 * kWarpgroupRows, device) <=
         rows_in_series(problem, 2 * kWarpgroupRows, device) * kThirdConsumerGain;
}

// Over an even sample of the tiles of queries.
double mean_steps(const Problem& problem, gpu::TileShape shape) {
  constexpr int kMostSamples = 16;
  const Visibility band = problem.static_visibility();
  const int64_t tiles = ceil_div(problem.queries, shape.held);
  const int samples = lesser<int64_t>(tiles, kMostSamples);
  double steps = 0;
  for (int i = 0; i < samples; ++i) {
    const int tile = (2 * i + 1) * tiles / (2 * samples);
    const Interval keys = band.seen_by_any(Interval::of_size(tile * shape.held, shape.held));
    steps += ceil_div(keys.size(), shape.streamed);
  }
  return steps / samples;
}

// It follows the scores that are computed, hidden or not. The constants were fitted on an H100.
template <class Tiles>
double relative_time(const Problem& problem, const Device& device) {
  constexpr int kKeysOfAStep = 16;        // what a step costs besides its keys
  constexpr int kChannelsOfAScore = 256;  // and a score besides its products
  constexpr float kGain = ForwardRoles<Tiles>::kConsumers == 3 ? kThirdConsumerGain : 1;
  return rows_in_series(problem, Tiles::shape().held, device, Tiles::kBlockHeads) *
         mean_steps(problem, Tiles::shape()) * (Tiles::kStreamed + kKeysOfAStep) *
         (Tiles::kHeadSize + kChannelsOfAScore) / kGain;
}

bool has_keys_for_every_query(const Problem& problem) {
  if (problem.is_packed() || problem.has_lengths_or_bands()) return false;
  const Visibility band = problem.static_visibility();
  return !band.seen_by(0).empty() && !band.seen_by(band.rows - 1).empty();
}

// That a tile of queries in the middle visits.
int typical_keys(const Problem& problem, int tile) {
  const Interval rows = Interval::of_size((problem.queries - tile) / 2, tile);
  return problem.static_visibility().seen_by_any(rows).size();
}

// Of one head, hidden or not.
double scores_computed(const Problem& problem, int tile) {
  return double(round_up(problem.queries, tile)) * typical_keys(problem, tile);
}

// For blocks that hold `tile` queries each. It is false where no pairing pays.
Pairing choose_pairing(const Problem& problem, int tile, int multiprocessors) {
  // Shorter work does not reach the power limit, and loses 1 or 2% to waiting for a partner.
  constexpr int kMinWaves = 2, kMinKeys = 1024;
  constexpr double kMaxWaste = 0.02;

  const int64_t items = all_heads(problem) * ceil_div(problem.queries, tile);
  if (multiprocessors < 2 || items < kMinWaves * multiprocessors) return {};
  if (!has_keys_for_every_query(problem) || typical_keys(problem, tile) < kMinKeys) return {};

  // Heads of a group see just the same keys, but only rows can have their last wave split.
  // Taller items move the tiles of keys, and so the last bits.
  const double waste = scores_computed(problem, 2 * tile) / scores_computed(problem, tile) - 1;
  if (waste > 0 && problem.group_size() % 2 == 0) return {.heads = 1};
  return {.rows = waste <= kMaxWaste && !problem.reproducible ? tile : 0};
}

template <class Element>
class ForwardLauncher {
 public:
  ForwardLauncher(const Problem& problem, const ForwardBuffers& buffers, Context context)
      : problem_(problem),
        buffers_(buffers),
        context_(context),
        counter_(context_.workspace.take<int>(1)) {}

  void run() {
    if (Plain::serves(problem_)) return run_without_features();
    with_variant(
        FeaturedForwardVariants{} + PerCallForwardVariants{},
        [&]<class Tiles>(Tiles) { return fits<Tiles>(problem_); },
        [&]<class Tiles>(Tiles) { run_with<Tiles>(); });
  }

 private:
  template <class Tiles>
  static constexpr bool kMaySplit =
      kIsPaired<Tiles> || contains<Splitting<Tiles>>(PlainForwardVariants{});

  void run_without_features() {
    const bool is_short = !problem_.is_packed() && !gpu::has_keys_to_split(problem_);
    const auto is_tall = [&] { return suits_three_consumers(problem_, context_.device); };
    if (fits<Variant<Forward64>>(problem_)) {
      if (is_short) return run_with_fastest(ShortVariants64{});
      return is_tall() ? run_with<Variant<Forward64>>() : run_with<Variant<Forward64Short>>();
    }
    if (fits<Variant<Forward128>>(problem_)) {
      if (is_short) return run_with_fastest(ShortVariants128{});
      if (fits<Variant<Forward96>>(problem_) && is_tall()) return run_with<Variant<Forward96>>();
      return run_in_pairs_if_that_pays<Variant<Forward128>>();
    }
    if (fits<Variant<Forward192>>(problem_)) return run_with<Variant<Forward192>>();
    if (is_short) return run_with_fastest(ShortVariants256{});
    run_in_pairs_if_that_pays<Variant<Forward256>>();
  }

  template <class... Tiles>
  void run_with_fastest(TypeList<Tiles...> variants) {
    const double times[] = {fits<Tiles>(problem_) ? relative_time<Tiles>(problem_, context_.device)
                                                  : INFINITY...};
    int skipped = std::ranges::min_element(times) - times;
    with_variant(
        variants, [&](auto) { return skipped-- == 0; }, [&]<class Own>(Own) { run_with<Own>(); });
  }

  template <class Tiles>
  void run_in_pairs_if_that_pays() {
    pairing_ = choose_pairing(problem_, Tiles::kHeld, context_.device.multiprocessors);
    pairing_ ? run_with<Paired<Tiles>>() : run_with<Tiles>();
  }

  template <class Tiles>
  void run_with() {
    const gpu::TileShape shape = pairing_.shape_of_item(Tiles::shape());
    const int token_bytes = (problem_.head_size + problem_.value_head_size) * kElementBytes;
    gpu::WorkList list =
        make_work_list(problem_,
                       {.shape = shape,
                        .token_bytes = token_bytes,
                        .heads_per_item = pairing_.heads_per_item() * Tiles::kBlockHeads,
                        .blocks_per_item = Tiles::kClusterBlocks},
                       context_);
    if constexpr (kMaySplit<Tiles>) {
      const int workers = context_.device.multiprocessors / Tiles::kClusterBlocks;
      const PartialResults partials = split_tail(list, problem_, shape, workers, context_);
      if (list.tail.items > 0) {
        launch<std::conditional_t<kIsPaired<Tiles>, Tiles, Splitting<Tiles>>>(list, partials);
        return merge_tail(list, problem_, shape, buffers_, partials, context_);
      }
    }
    launch<Tiles>(list, {});
  }

  template <class Tiles>
  void launch(const gpu::WorkList& list, PartialResults partials) const {
    const auto map = [&](Side side, const void* data, Layout layout, int rows) {
      return map_of(problem_, side, data, layout, rows, context_);
    };
    const Broadcast& bias = problem_.bias.shape;
    context_.launch_persistent<Forward<Element, Tiles>>(
        list.size(),
        {.query = map(Side::kQueries, buffers_.query, problem_.query_layout(), kWarpgroupRows),
         .key = map(Side::kKeys, buffers_.key, problem_.key_layout(), Tiles::kStreamed),
         .value = map(Side::kKeys, buffers_.value, problem_.value_layout(), Tiles::kStreamed),
         .bias = Tiles::kStagesBias
                     ? context_.tensor_map({problem_.bias.data,
                                            {bias.batch * bias.heads, bias.rows, 1, bias.columns},
                                            Tiles::kHeld})
                     : TensorMap{},
         .problem = problem_,
         .buffers = buffers_,
         .work = kIsPaired<Tiles> ? gpu::WorkSource{list, context_.cleared(counter_)}
                                  : share_out(list, counter_, context_),
         .partials = partials,
         .pairing = pairing_});
  }

  const Problem& problem_;
  const ForwardBuffers& buffers_;
  Context context_;
  int* const counter_;  // of claimed work
  Pairing pairing_;     // for a variant that is Paired
};

// With small heads the work is in the bias, which the portable kernel loads ahead. This one beats
// that only where it stages the bias too, and has rows for three consumers.
bool loses_to_sm80(const Problem& problem, const Device& device) {
  return sm80_stages_bias(problem) && !(fits<Variant<ForwardWithBias<64>, OnlyBiased>>(problem) &&
                                        suits_three_consumers(problem, device));
}

}  // namespace

bool sm90_forward(const Problem& problem, const ForwardBuffers& buffers, Context context) {
  if (context.chosen_family != kSm90 && loses_to_sm80(problem, context.device)) return false;
  with_narrow_element(problem.element_type, [&]<class Element>(Element) {
    ForwardLauncher<Element>(problem, buffers, context).run();
  });
  return true;
}

}  // namespace jax_attn::cuda
