// The shared memory of a serving block, and its producer: two warps for the keys and two for the
// values, which each fill half of every tile. The first also claims the work.
#pragma once

#include <cstdint>

#include "cuda/device/serving/rows.h"
#include "cuda/device/serving/schedule.h"
#include "cuda/device/serving/staged_slab.h"
#include "cuda/device/sm90/cluster_queue.h"
#include "cuda/device/sm90/serving/config.h"
#include "cuda/device/tma/shared_tile.h"
#include "cuda/device/tma/work_queue.h"

namespace jax_attn::sm90 {

inline constexpr int kWarpsOfASide = kWarpgroupWarps / serving::kSides;

template <class Element, class Tiles>
struct ServingStorage {
  static constexpr int kConsumers = Tiles::BlockRoles::kConsumers;
  static constexpr bool kIsPaired = Tiles::kClusterBlocks == 2;
  using Tile = SharedTile<Element, Tiles::kStreamed, Tiles::kHeadSize>;
  using Slab = serving::StagedSlab<Element, Tiles::kHeadSize>;

  Tile key[Tiles::kStages];
  Tile value[Tiles::kStages];
  SharedTile<Element, kWarpgroupRows, Tiles::kHeadSize> query[kConsumers];
  OnlyIf<Tiles::kConverts, Slab[kWarpgroupWarps][Tiles::kStagedSlabs]> slabs;
  OnlyIf<Tiles::kConverts, serving::KeyScales<Tiles::kStreamed>[Tiles::kStages]> key_scales;

  Pipeline<Tiles::kStages> key_pipeline;
  Pipeline<Tiles::kStages> value_pipeline;

  // It must outlast the tasks whose slabs are still staged, or the producer would wait for itself.
  TaskQueue<serving::Run, 8> queue;

  // The two blocks claim in turn, so neither gets more than two tickets ahead.
  using Tickets = ClusterQueue<2, 4>;
  OnlyIf<kIsPaired, Tickets> tickets;

  JAX_ATTN_DEVICE void initialise() {
    constexpr int kWarps = Tiles::BlockRoles::kConsumerWarps;
    key_pipeline.initialise(kWarps * Tiles::kClusterBlocks, kWarpsOfASide);
    value_pipeline.initialise(kWarps * Tiles::kClusterBlocks, kWarpsOfASide);
    queue.initialise(kWarps + kWarpgroupWarps);
    if constexpr (kIsPaired) tickets.initialise();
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
    // A block must outlive the other's last arrivals at its barriers.
    if constexpr (Storage::kIsPaired) pipeline().drain(filled_);
  }

 private:
  static constexpr int kShareKeys = Tiles::kStreamed / kWarpsOfASide;
  static constexpr int kShareSlabs = kShareKeys / serving::kSlabKeys;
  static constexpr int kBoxKeys = Pages::kSizeMultiple, kBoxes = kShareKeys / kBoxKeys;

  JAX_ATTN_DEVICE static int rank() { return Storage::kIsPaired ? Storage::Tickets::rank() : 0; }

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
    const bool has_run = run.advance(params_.common, [&] { return claim(); });
    if (Storage::kIsPaired && run.is_first)
      run.narrow_rows(rank() * kServingBlockRows, kServingBlockRows);
    if (ptx::elect_one()) has_run ? void(shared_.queue.push(item, run)) : shared_.queue.close(item);
    if (has_run && run.is_first && run.steps > 0)
      serving::prefetch_queries(params_.common, run, sizeof(Element));
    ptx::sync_warp();
  }

  JAX_ATTN_DEVICE serving::Ticket claim() {
    if constexpr (Storage::kIsPaired) {
      const auto for_pair = [&] {
        return serving::Ticket::claim(params_.common, ptx::block_index() / 2).word;
      };
      if (ptx::elect_one()) shared_.tickets.request(claimed_, claimed_ % 2, for_pair);
      ptx::sync_warp();
      return {shared_.tickets.await(claimed_++)};
    } else {
      return serving::Ticket::claim_for_block(params_.common);
    }
  }

  // TMA can neither leave out the keys that may be NaN, nor follow small pages. Every instruction
  // of its path takes a turn from a softmax, so the lanes look up the boxes of several steps at
  // once.
  JAX_ATTN_DEVICE void load(const serving::Run& run, int steps) {
    constexpr int kBatchSteps = warp::kThreads / kBoxes;
    int own_token = 0;
#pragma unroll 1
    for (uint32_t step = 0; step < uint32_t(steps); ++step, ++filled_) {
      const int first = first_key(run) + step * Tiles::kStreamed;
      const bool has_boxes = !(problem_.features & kSmallPages);
      if (has_boxes && step % kBatchSteps == 0) {
        const uint32_t lane = warp::lane();
        own_token =
            token_of(run, first + lane / kBoxes * Tiles::kStreamed + lane % kBoxes * kBoxKeys);
      }
      const bool is_whole = has_boxes && run.keys.contains(Interval::of_size(first, kShareKeys));
      ptx::uniform(is_whole) ? load_by_tma(run, own_token, step % kBatchSteps * kBoxes)
                             : load_by_lanes(run, first);
    }
  }

  // As the tensor map counts them.
  JAX_ATTN_DEVICE int token_of(const serving::Run& run, int key) const {
    const serving::KeySource source(params_.common, run, side());
    const uint32_t row = source.row_of(source.look_up(key));
    return problem_.heads_first ? row : row / problem_.key_heads;
  }

  // The lanes from `first_lane` have the tokens of its boxes.
  JAX_ATTN_DEVICE void load_by_tma(const serving::Run& run, int own_token, int first_lane) {
    const int head = problem_.heads_first ? 0 : run.key_head;
    const ptx::CachePolicy policy = ptx::cache_policy(run.reads_keys_alone);
    int tokens[kBoxes];
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) tokens[box] = ptx::shuffle(own_token, first_lane + box);
    pipeline().acquire(filled_);
    if (ptx::elect_one()) {
      ptx::Mbarrier& barrier =
          pipeline().publish_copies(filled_, Storage::Tile::kBytes / kWarpsOfASide);
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        tile(filled_).load_rows(policy, first_row() + box * kBoxKeys, params_.maps[side()],
                                {0, head, tokens[box]}, barrier);
      }
    }
    ptx::sync_warp();
  }

  JAX_ATTN_DEVICE void load_by_lanes(const serving::Run& run, int first) {
    const serving::KeySource source(params_.common, run, side());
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
    ptx::fence_async_proxy();
    arrive_as_warp(pipeline().full(filled_));
  }

  // A warp converts one slab of each tile. Copies run a whole ring of slabs ahead of that, from one
  // task into the next. Where there are no steps, the ring is emptied.
  JAX_ATTN_DEVICE void stage_and_convert(const serving::Run& run, int steps) {
    static_assert(kShareSlabs == Tiles::kClusterBlocks);
    const bool is_draining = steps == 0;
    const serving::KeySource source(params_.common, run, side());
    int own_key = first_key(run) + rank() * serving::kSlabKeys + source.lane;
    if (is_draining) ptx::wait_for_copies();
#pragma unroll 1
    for (int left = is_draining ? staged_ - filled_ : steps; left > 0;
         --left, own_key += Tiles::kStreamed) {
      serving::KeySource::Key key;
      if (!is_draining) key = source.look_up(own_key);
      if (is_draining || staged_ - filled_ == Tiles::kStagedSlabs) convert(filled_++, source.lane);
      if (!is_draining) staged_slab(staged_++).start(source, key, array().quantisation.format);
      ptx::commit_copies();
    }
  }

  JAX_ATTN_DEVICE auto& staged_slab(uint32_t item) const {
    return shared_.slabs[warp_][item % Tiles::kStagedSlabs];
  }

  JAX_ATTN_DEVICE void convert(uint32_t item, uint32_t lane) {
    const int first = first_row() + rank() * serving::kSlabKeys;
    ptx::wait_for_all_but_latest_groups<Tiles::kStagedSlabs - 1>();
    pipeline().acquire(item);
    ptx::sync_warp();
    const float scale =
        staged_slab(item).convert(array().quantisation, side(), lane, tile(item), first);
    if (side() == serving::kKeys)
      shared_.key_scales[pipeline().stage(item)].set(first + lane, scale);
    ptx::fence_async_proxy();
    ptx::sync_warp();
    if (ptx::elect_one())
      Storage::kIsPaired ? exchange_slabs(item, first) : pipeline().publish(item);
    ptx::sync_warp();
  }

  // Sends this slab to the other block, and expects as much from there.
  JAX_ATTN_DEVICE void exchange_slabs(uint32_t item, int first) {
    constexpr int kPanelBytes = serving::kSlabKeys * kPanelRowBytes,
                  kScaleBytes = serving::kSlabKeys * sizeof(float);
    const bool has_scales = side() == serving::kKeys;
    ptx::Mbarrier& barrier = pipeline().publish_copies(
        item, panels_for(Tiles::kHeadSize) * kPanelBytes + has_scales * kScaleBytes);
    const auto send = [&](uint32_t address, int bytes) {
      ptx::bulk_copy_to(address, address, bytes, barrier, 1 - rank());
    };
#pragma unroll
    for (int column = 0; column < Tiles::kHeadSize; column += kPanelColumns)
      send(tile(item).box_address(first, column), kPanelBytes);
    if (has_scales) send(shared_.key_scales[pipeline().stage(item)].address_of(first), kScaleBytes);
  }

  const ServingParams& params_;
  const Problem& problem_;
  Storage& shared_;
  const uint32_t warp_;
  uint32_t filled_ = 0;  // tiles
  uint32_t staged_ = 0;
  uint32_t claimed_ = 0;
};

}  // namespace jax_attn::sm90
