// The portable serving kernel. Every warp loads a slab of the keys or of the values, a step ahead,
// and the warps that have rows multiply.
#pragma once

#include "cuda/device/mma/products.h"
#include "cuda/device/serving/result.h"
#include "cuda/device/serving/rows.h"
#include "cuda/device/serving/staged_slab.h"
#include "cuda/device/sm80/serving_config.h"
#include "cuda/device/warp/online_softmax.h"

namespace jax_attn::sm80 {

template <class Tiles>
struct ServingStorage {
  using Element = typename Tiles::Element;
  using Tile = mma::SharedTile<Element, Tiles::kStreamed, Tiles::kHeadSize>;
  static constexpr int kSlabs = Tiles::kStreamed / serving::kSlabKeys;

  // Two stages of the keys or the values. Quantised ones take so little room that a converted tile
  // fits beside them.
  union Stages {
    Tile tiles[2];
    struct {
      Tile converted;
      serving::StagedSlab<Element, Tiles::kHeadSize> slabs[2][kSlabs];
    } quantised;
  };

  mma::SharedTile<Element, Tiles::kHeld, Tiles::kHeadSize> query;
  Stages sides[serving::kSides];
  serving::KeyScales<Tiles::kStreamed> key_scales;
  serving::SharedRun run;
};

template <class Tiles>
class ServingRun {
  using Element = typename Tiles::Element;
  using Math = typename Tiles::Math;
  using Features = typename Tiles::Features;
  using Storage = ServingStorage<Tiles>;
  using Scores = warp::Accumulator<Tiles::kStreamed>;
  using Softmax = warp::SoftmaxFor<Element, Scores, Features>;
  using RowTile = serving::RowTile<Scores>;

 public:
  using Out = mma::WeightedSum<Element, Tiles::kHeadSize>;

  JAX_ATTN_DEVICE ServingRun(const serving::Params& params, Storage& shared,
                             const serving::Run& run)
      : params_(params),
        problem_(params.problem),
        shared_(shared),
        run_(run),
        warp_(warp::index()),
        scale_(problem_.scale(run_.request.entry)),
        unmasked_(RowTile::template unmasked<Features>(problem_, run_, scale_)),
        softmax_(warp::remaining_scale<Features>(problem_, scale_).magnitude) {
    mma::clear(out_);
  }

  JAX_ATTN_DEVICE void run(serving::EarlierRuns<Out>& earlier) {
    const int steps = ptx::uniform(run_.steps);
    const bool has_rows = ptx::uniform(first_row() < run_.rows.size());
    if (run_.is_first && steps > 0 && has_rows)
      serving::copy_queries<Element, Tiles::kHeadSize>(params_, run_, first_row(), shared_.query,
                                                       first_row());
#pragma unroll 1
    for (int step = -1; step < steps; ++step) {
      if (step >= 0) ptx::wait_for_copies(), ptx::sync_block();
      if (step + 1 < steps && is_loader()) start_slab(step + 1);
      if (step < 0) continue;
      if (problem_.features & kQuantisedCache) convert_slab(step), ptx::sync_block();
      if (has_rows) absorb(step);
    }
    serving::finish_run<Element>(params_, run_, first_row(), softmax_, out_[0], earlier);
  }

 private:
  JAX_ATTN_DEVICE int first_row() const { return warp_ * warp::kRows; }
  JAX_ATTN_DEVICE int first_key(int step) const {
    return run_.template first_key<Tiles::kStreamed>() + step * Tiles::kStreamed;
  }

  // Where only two warps load, they are the last, which in decoding have no rows.
  JAX_ATTN_DEVICE serving::CacheSide side() const {
    return serving::CacheSide(warp_ % serving::kSides);
  }
  JAX_ATTN_DEVICE int slab() const { return (Tiles::kWarps - 1 - warp_) / serving::kSides; }
  JAX_ATTN_DEVICE bool is_loader() const { return slab() < Storage::kSlabs; }

  JAX_ATTN_DEVICE void start_slab(int step) {
    const int first = slab() * serving::kSlabKeys;
    const serving::KeySource source(params_, run_, side());
    const auto key = source.look_up(first_key(step) + first + source.lane);
    auto& stages = shared_.sides[side()];
    if (source.array.quantisation)
      return stages.quantised.slabs[step % 2][slab()].start(source, key,
                                                            source.array.quantisation.format);
    source.copy_slab<Element, Tiles::kHeadSize>(key, stages.tiles[step % 2], first);
  }

  JAX_ATTN_DEVICE void convert_slab(int step) {
    const Quantisation& quantisation = params_.cache[side()].quantisation;
    if (!is_loader() || !quantisation) return;
    const int first = slab() * serving::kSlabKeys;
    auto& stages = shared_.sides[side()].quantised;
    const float scale = stages.slabs[step % 2][slab()].convert(quantisation, side(), warp::lane(),
                                                               stages.converted, first);
    if (side() == serving::kKeys) shared_.key_scales.set(first + warp::lane(), scale);
  }

  JAX_ATTN_DEVICE const typename Storage::Tile& tile_of(serving::CacheSide which, int step) const {
    const auto& stages = shared_.sides[which];
    return params_.cache[which].quantisation ? stages.quantised.converted : stages.tiles[step % 2];
  }

  JAX_ATTN_DEVICE void absorb(int step) {
    Scores scores[1];
    mma::clear(scores);
    mma::add_scores<Math>(scores, shared_.query, first_row(), tile_of(serving::kKeys, step));
    if (problem_.key_quantisation) shared_.key_scales.apply(scores[0]);
    RowTile{problem_, run_, first_row(), first_key(step)}.template make_logits<Features>(
        scores[0], scale_, unmasked_);
    typename Softmax::Weights weights[1];
    softmax_.absorb(scores[0], weights[0], out_[0]);
    mma::add_weighted_rows<Math>(out_, weights, tile_of(serving::kValues, step));
  }

  const serving::Params& params_;
  const Problem& problem_;
  Storage& shared_;
  const serving::Run& run_;
  const int warp_;
  const float scale_;
  const Interval unmasked_;
  Softmax softmax_;
  Out out_[1];
};

template <class Tiles>
JAX_ATTN_DEVICE void run_kernel(Serve<Tiles>, const serving::Params& params) {
  static_assert(sizeof(ServingStorage<Tiles>) <= Tiles::kSharedBytes &&
                Tiles::kSharedBytes <= mma::kSmallSharedBytes);
  auto& shared = ptx::shared_storage<ServingStorage<Tiles>>();
  serving::EarlierRuns<typename ServingRun<Tiles>::Out> earlier;
  shared.run.for_each(params, [&](const serving::Run& run) {
    ServingRun<Tiles>(params, shared, run).run(earlier);
  });
}

}  // namespace jax_attn::sm80
