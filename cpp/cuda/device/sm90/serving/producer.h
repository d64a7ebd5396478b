// The shared memory of a serving block, and its producer: two warps for the keys and two for the
// values, which each fill half of every tile. The first also claims the work.
#pragma once

#include <cstdint>

#include "cuda/device/serving/schedule.h"
#include "cuda/device/serving/staged_slab.h"
#include "cuda/device/sm90/serving/config.h"
#include "cuda/device/tma/shared_tile.h"
#include "cuda/device/tma/work_queue.h"

namespace jax_attn::sm90 {

inline constexpr int kWarpsOfASide = kWarpgroupWarps / serving::kSides;

template <class Element, class Tiles>
struct ServingStorage {
  static constexpr int kConsumers = ServingRoles::kConsumers;
  using Tile = SharedTile<Element, Tiles::kStreamed, Tiles::kHeadSize>;
  using Slab = serving::StagedSlab<Element, Tiles::kHeadSize>;

  Tile key[Tiles::kStages];
  Tile value[Tiles::kStages];
  OnlyIf<!Tiles::kQueryInRegisters,
         SharedTile<Element, kWarpgroupRows, Tiles::kHeadSize>[kConsumers]>
      query;
  OnlyIf<Tiles::kConverts, Slab[kWarpgroupWarps][Tiles::kStagedSlabs]> slabs;
  OnlyIf<Tiles::kConverts, serving::KeyScales<Tiles::kStreamed>[Tiles::kStages]> key_scales;

  Pipeline<Tiles::kStages> key_pipeline;
  Pipeline<Tiles::kStages> value_pipeline;

  // It must outlast the tasks whose slabs are still staged, or the producer would wait for itself.
  TaskQueue<serving::Run, 8> queue;

  JAX_ATTN_DEVICE void initialise() {
    constexpr int kWarps = ServingRoles::kConsumerWarps;
    key_pipeline.initialise(kWarps, kWarpsOfASide);
    value_pipeline.initialise(kWarps, kWarpsOfASide);
    queue.initialise(kWarps + kWarpgroupWarps);
    if constexpr (Tiles::kConverts) {  // for keys that are not quantised beside values that are
#pragma unroll 1
      for (int i = 0; i < Tiles::kStages * Tiles::kStreamed; ++i)
        key_scales[i / Tiles::kStreamed].set(i % Tiles::kStreamed, 1.0f);
    }
  }
};

template <class Element, class Tiles>
class ServingProducer {
 public:
  using Storage = ServingStorage<Element, Tiles>;

  JAX_ATTN_DEVICE ServingProducer(const ServingParams& params, Storage& shared, int own_warp)
      : params_(params), problem_(params.common.problem), shared_(shared), warp_(own_warp) {}

  JAX_ATTN_DEVICE void run() {
    if (!array().quantisation && ptx::elect_one()) ptx::prefetch_tensor_map(params_.maps[side()]);
    ptx::wait_for_previous_kernel();
#pragma unroll 1
    for (uint32_t item = 0;; ++item) {
      if (warp_ == 0) schedule(item);
      const bool has_run = shared_.queue.has(item);
      const serving::Run& run = shared_.queue[item];
      const int steps = has_run ? ptx::uniform(run.steps) : 0;
      if (Tiles::kConverts && array().quantisation) {
        if constexpr (Tiles::kConverts) stage_and_convert(run, steps);
      } else if (steps > 0) {
        load(run, steps);
      }
      if (!has_run) break;
      shared_.queue.pop(item);
    }
    ptx::let_next_kernel_start();
  }

 private:
  static constexpr int kShareKeys = Tiles::kStreamed / kWarpsOfASide;
  static constexpr int kShareSlabs = kShareKeys / serving::kSlabKeys;

  JAX_ATTN_DEVICE serving::CacheSide side() const {
    return serving::CacheSide(warp_ / kWarpsOfASide);
  }
  JAX_ATTN_DEVICE const serving::CacheArray& array() const { return params_.common.cache[side()]; }
  JAX_ATTN_DEVICE auto& pipeline() const {
    return side() == serving::kKeys ? shared_.key_pipeline : shared_.value_pipeline;
  }
  JAX_ATTN_DEVICE auto& tile(uint32_t item) const {
    return (side() == serving::kKeys ? shared_.key : shared_.value)[pipeline().stage(item)];
  }

  // Of this warp's share.
  JAX_ATTN_DEVICE int first_row() const { return warp_ % kWarpsOfASide * kShareKeys; }
  JAX_ATTN_DEVICE int first_key(const serving::Run& run) const {
    return run.first_key<Tiles::kStreamed>() + first_row();
  }

  JAX_ATTN_DEVICE void schedule(uint32_t item) {
    serving::Run run = item == 0 ? serving::Run{} : shared_.queue[item - 1];
    const bool has_run = run.advance(params_.common);
    if (ptx::elect_one()) has_run ? void(shared_.queue.push(item, run)) : shared_.queue.close(item);
    ptx::sync_warp();
  }

  // TMA can neither leave out the keys that may be NaN, nor follow small pages.
  JAX_ATTN_DEVICE void load(const serving::Run& run, int steps) {
    const serving::KeySource source(params_.common, run, side());
    const Interval by_tma = problem_.features & kSmallPages ? Interval{} : run.keys;
    int first = first_key(run);
#pragma unroll 1
    for (; steps > 0; --steps, ++filled_, first += Tiles::kStreamed) {
      ptx::uniform(by_tma.contains(Interval::of_size(first, kShareKeys)))
          ? load_by_tma(source, run.key_head, first)
          : load_by_lanes(source, first);
    }
  }

  JAX_ATTN_DEVICE void load_by_tma(const serving::KeySource& source, int key_head, int first) {
    constexpr int kBoxKeys = Pages::kSizeMultiple, kBoxes = kShareKeys / kBoxKeys;
    const uint32_t own_row = source.row_of(source.look_up(first + source.lane % kBoxes * kBoxKeys));
    const int own_token = problem_.heads_first ? own_row : own_row / problem_.key_heads;
    const int head = ptx::uniform(problem_.heads_first ? 0 : key_head);
    int tokens[kBoxes];
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) tokens[box] = ptx::shuffle(own_token, box);
    pipeline().acquire(filled_);
    if (ptx::elect_one()) {
      ptx::Mbarrier& barrier =
          pipeline().publish_copies(filled_, Storage::Tile::kBytes / kWarpsOfASide);
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        tile(filled_).load_rows(source.policy, first_row() + box * kBoxKeys, params_.maps[side()],
                                {0, head, tokens[box]}, barrier);
      }
    }
    ptx::sync_warp();
  }

  JAX_ATTN_DEVICE void load_by_lanes(const serving::KeySource& source, int first) {
    serving::KeySource::Key keys[kShareSlabs];
#pragma unroll
    for (int slab = 0; slab < kShareSlabs; ++slab)
      keys[slab] = source.look_up(first + slab * serving::kSlabKeys + source.lane);
    pipeline().acquire(filled_);
#pragma unroll
    for (int slab = 0; slab < kShareSlabs; ++slab) {
      source.copy_slab<Element, Tiles::kHeadSize>(keys[slab], tile(filled_),
                                                  first_row() + slab * serving::kSlabKeys);
    }
    ptx::wait_for_copies();
    publish(filled_);
  }

  JAX_ATTN_DEVICE void publish(uint32_t item) {
    ptx::fence_async_proxy();
    arrive_as_warp(pipeline().full(item));
  }

  // Copies run a whole ring of slabs ahead of their conversion, from one task into the next. Where
  // there are no steps, the ring is emptied.
  JAX_ATTN_DEVICE void stage_and_convert(const serving::Run& run, int steps) {
    const bool is_draining = steps == 0;
    const serving::KeySource source(params_.common, run, side());
    const uint32_t first = first_key(run) + source.lane;
    const uint32_t slabs = is_draining ? staged_ - filled_ : steps * kShareSlabs;
    if (is_draining) ptx::wait_for_copies();
#pragma unroll 1
    for (uint32_t slab = 0; slab < slabs; ++slab) {
      serving::KeySource::Key key;
      if (!is_draining)
        key = source.look_up(first + slab / kShareSlabs * Tiles::kStreamed +
                             slab % kShareSlabs * serving::kSlabKeys);
      if (is_draining || staged_ - filled_ == Tiles::kStagedSlabs) convert_oldest(source.lane);
      if (!is_draining) staged_slab(staged_++).start(source, key, array().quantisation.format);
      ptx::commit_copies();
    }
  }

  JAX_ATTN_DEVICE auto& staged_slab(uint32_t index) const {
    return shared_.slabs[warp_][index % Tiles::kStagedSlabs];
  }

  JAX_ATTN_DEVICE void convert_oldest(uint32_t lane) {
    const uint32_t item = filled_ / kShareSlabs, slab = filled_ % kShareSlabs;
    const int first = first_row() + slab * serving::kSlabKeys;
    ptx::wait_for_all_but_latest_groups<Tiles::kStagedSlabs - 1>();
    if (slab == 0) pipeline().acquire(item);
    ptx::sync_warp();
    const float scale =
        staged_slab(filled_++).convert(array().quantisation, side(), lane, tile(item), first);
    if (side() == serving::kKeys)
      shared_.key_scales[pipeline().stage(item)].set(first + lane, scale);
    slab == kShareSlabs - 1 ? publish(item) : ptx::sync_warp();
  }

  const ServingParams& params_;
  const Problem& problem_;
  Storage& shared_;
  const uint32_t warp_;
  uint32_t filled_ = 0;  // shares of a tile or, of a quantised cache, slabs
  uint32_t staged_ = 0;
};

}  // namespace jax_attn::sm90
