// The small kernels before and after a main one.
#include "gpu/key_centres.h"
#include "gpu/tail_rows.h"
#include "gpu/tile_lists.h"
#include "gpu/work_tables.h"
#include "rocm/gfx942/global_rows.h"
#include "rocm/gfx942/params.h"

namespace jax_attn::gfx942 {

// A block repacks one tile of values, and each of its waves one fragment. Neighbouring blocks take
// neighbouring heads, as memory has them.
template <int kHead>
JAX_ATTN_DEVICE void repack(const RepackParams& params) {
  constexpr int kKeys = ForwardTiles::kStreamed;
  const Problem& problem = params.problem;
  const ValueGroups& groups = params.groups;
  const TileSlots slots = ValueGroups::slots_of(problem);
  const uint32_t block = Lanes::block(), slot = block / problem.key_heads;
  const int head = block % problem.key_heads, entry = slot / slots.live_count();
  const int batch = groups.is_shared ? entry * problem.key_sharers : entry;
  const HeldTile tile = slots.tile_in(batch, slot % slots.live_count());
  const Visibility band = tile.sequence.visibility;
  const Interval needed =
      groups.is_shared ? Interval{0, band.columns} : band.seen_by_any(band.live_rows());
  if (tile.rows.intersect(needed).empty()) return;

  const Lane lane = Lane::own();
  const int first_key = Runs<kKeys>::first(lane.quarter, Lanes::warp());
  const auto columns =
      GlobalRows::of(params.value, problem.value_layout(), tile.sequence, Side::kKeys, head)
          .tile(tile.rows.begin, kKeys)
          .template load_columns<kHead>(lane, first_key);
  const int group = ValueGroups::Numbering::from(tile.rows.begin + first_key);
  if (group < 0) return;
  auto* const target = groups.first_of<ValueGroup<kHead>>(problem, tile.sequence, tile.place, head);
#pragma unroll
  for (int word = 0; word < columns.kWords; ++word)
    target[group].chunks[word][lane.row] = columns.transposed(word);
}

template <class Rows>
JAX_ATTN_DEVICE void merge(const MergeParams<Rows>& params) {
  alignas(gpu::MergeStorage) JAX_ATTN_LDS std::byte shared[sizeof(gpu::MergeStorage)];
  gpu::merge(
      params.merge, *reinterpret_cast<gpu::MergeStorage*>(shared), Lanes::block(), Lanes::thread(),
      [] { isa::barrier(); },
      [&](int64_t offset, const gpu::LaneChannels& out) {
        const auto values = __builtin_bit_cast(Accumulator, out);
        *reinterpret_cast<Operand*>(static_cast<uint16_t*>(params.merge.buffers.out) + offset) =
            params.merge.problem.element_type == ElementType::kBFloat16
                ? to_operand<BFloat16>(values, params.rounding)
                : to_operand<Float16>(values);
      });
}

struct Floats {
  template <class Element>
  JAX_ATTN_DEVICE static float widen(uint32_t word, int index) {
    return gfx942::widen<Element>(word, index);
  }

  template <class Element>
  JAX_ATTN_DEVICE static uint32_t pack(const float* values) {
    return round_pair<Element>(values[0], values[1], Rounding::kNearestEven);
  }
};

// For a kernel that derives more from its block's index than the scalar registers hold.
struct VectorLanes : Lanes {
  JAX_ATTN_DEVICE static int block() { return isa::opaque(Lanes::block()); }
};

template <class Element>
JAX_ATTN_DEVICE void find_centres() {
  JAX_ATTN_LDS gpu::CentreStorage shared;
  gpu::find_centres<VectorLanes, Element, Floats>(isa::argument<gpu::CentreParams>(), shared);
}

JAX_ATTN_KERNEL(gpu::kCentreThreads, 1) centres_bf16(gpu::CentreParams) {
  find_centres<BFloat16>();
}
JAX_ATTN_KERNEL(gpu::kCentreThreads, 1) centres_f16(gpu::CentreParams) { find_centres<Float16>(); }

JAX_ATTN_KERNEL(kRepackThreads, 1) repack_64(RepackParams params) { repack<64>(params); }
JAX_ATTN_KERNEL(kRepackThreads, 1) repack_128(RepackParams params) { repack<128>(params); }

JAX_ATTN_KERNEL(gpu::MergeShape::kThreads, 1) merge_tail(MergeParams<gpu::TailRows> params) {
  merge(params);
}
JAX_ATTN_KERNEL(gpu::MergeShape::kThreads, 1) merge_jobs(MergeParams<SplitJobs> params) {
  merge(params);
}

JAX_ATTN_KERNEL(gpu::kSummaryWarps* kWaveLanes, 1) summarise_segments(gpu::TableParams params) {
  gpu::summarise_segments<Lanes>(params);
}

JAX_ATTN_KERNEL(kWaveLanes, 1) summarise_words(gpu::TableParams params) {
  gpu::summarise_words<Lanes>(params);
}

JAX_ATTN_KERNEL(kWaveLanes, 1) map_segments(gpu::TableParams params) {
  gpu::map_segments<VectorLanes>(params);
}

JAX_ATTN_KERNEL(gpu::kMaskWarps* kWaveLanes, 4) map_mask(gpu::TableParams params) {
  JAX_ATTN_LDS gpu::MapStorage shared;
  gpu::map_mask<Lanes>(params, shared);
}

JAX_ATTN_KERNEL(gpu::kOrderWindow, 1) order_tiles(gpu::TableParams params) {
  JAX_ATTN_LDS gpu::OrderStorage shared;
  gpu::order_tiles<Lanes>(params, shared);
}

JAX_ATTN_KERNEL(gpu::kMaxListWarps* kWaveLanes, 4) list_tiles(gpu::ListParams params) {
  JAX_ATTN_LDS gpu::ListStorage shared;
  gpu::list_tiles<Lanes>(params, shared);
}

}  // namespace jax_attn::gfx942
