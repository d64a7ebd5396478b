// The sm120 forward kernel in FP8. A block takes one tile of queries.
#pragma once

#include "cuda/device/fp8/rows.h"
#include "cuda/device/ptx/async_copy.h"
#include "cuda/device/ptx/mma.h"
#include "cuda/device/scores/hook.h"
#include "cuda/device/sm120/config.h"

namespace jax_attn::sm120 {

template <int kHeadSize>
struct Storage {
  fp8::Tile<kHeadSize> tiles[kStages];
  gpu::Task task;
};

// sums += a * b. One ldmatrix brings two steps' terms for eight columns.
template <int kColumns, int kDepth>
JAX_ATTN_DEVICE void add_product(warp::Accumulator<kColumns>& sums,
                                 const warp::Operand<Float8, kDepth>& a,
                                 const fp8::Matrix<kColumns, kDepth>& b) {
  constexpr int kGroupColumns = 8, kGroupSums = 4, kStepChunks = 2;
  const uint32_t lane = ptx::held_thread_index() % warp::kThreads;
  const uint4* const own = &b.chunks[lane / kGroupColumns][lane % kGroupColumns];
#pragma unroll
  for (int step = 0; step < a.kSteps; step += 2) {
#pragma unroll
    for (int group = 0; group < kColumns / kGroupColumns; ++group) {
      uint32_t terms[4];
      ptx::load_matrices(
          terms, ptx::shared_address(own + step * kStepChunks * kColumns + group * kGroupColumns));
      auto& part = reinterpret_cast<float (&)[kGroupSums]>(sums.values[group * kGroupSums]);
      ptx::mma<Float8>(part, a.registers[step], terms[0], terms[1]);
      ptx::mma<Float8>(part, a.registers[step + 1], terms[2], terms[3]);
    }
  }
}

// By the whole block. Only its last round, which has the label, is not whole.
template <int kHeadSize>
JAX_ATTN_DEVICE void start_load(fp8::Tile<kHeadSize>& target, const fp8::Tile<kHeadSize>& source) {
  constexpr int kBytes = sizeof source;
  const int own = ptx::held_thread_index() * warp::kChunkBytes;
#pragma unroll
  for (int first = 0; first < kBytes; first += kThreads * warp::kChunkBytes) {
    if (first + kThreads * warp::kChunkBytes > kBytes && first + own >= kBytes) break;
    ptx::copy_async<warp::kChunkBytes>(ptx::shared_address(&target) + own + first,
                                       reinterpret_cast<const char*>(&source) + own + first, true);
  }
}

template <class Element, int kHeadSize>
class Block {
 public:
  JAX_ATTN_DEVICE Block(const Params<kHeadSize>& params, Storage<kHeadSize>& shared)
      : params_(params),
        shared_(shared),
        rows_{params.call, shared.task, warp::index() * warp::kRows} {}

  JAX_ATTN_DEVICE void run() {
    out_.clear();
    rows_.store(shared_.task.steps > 0 ? attend() : fp8::RowTotals{}, out_);
  }

 private:
  JAX_ATTN_DEVICE fp8::RowTotals attend() {
    const gpu::Task& task = shared_.task;
    const fp8::Call<kHeadSize>& call = params_.call;
    const gpu::Step last =
        params_.work.template stream<false>(task, tile_shape(), task.head).take_last();
    const fp8::Tile<kHeadSize>* next = call.tiles_of(task) + call.quantised.tile_from(last.first);
    int left = task.steps - 1;
    start_load(shared_.tiles[left % kStages], *next);

    const fp8::RowTerms terms = rows_.quantise(query_);
    fp8::Softmax softmax;
    const Interval unmasked = warp::unmasked_keys(
        task.sequence.visibility, Interval::of_size(rows_.first_query(), warp::kRows));
#pragma unroll 1
    for (; left >= 0; --left) {
      ptx::wait_for_copies();
      ptx::sync_block();
      if (left > 0) start_load(shared_.tiles[(left - 1) % kStages], *--next);
      absorb(shared_.tiles[left % kStages], unmasked, terms, softmax);
    }
    return rows_.restore(softmax, terms, out_);
  }

  JAX_ATTN_DEVICE void absorb(const fp8::Tile<kHeadSize>& tile, Interval unmasked,
                              const fp8::RowTerms& terms, fp8::Softmax& softmax) {
    const fp8::TileLabel label = ptx::load_shared(&tile.label);
    fp8::Scores scores;
    scores.clear();
    add_product(scores, query_, tile.keys);
    if (!unmasked.contains(Interval::of_size(label.first_key, fp8::kTileKeys))) {
      rows_.hide(scores, label.first_key);
    }
    fp8::Weights weights;
    const fp8::LogitFactors factors(terms, label.key_scale);
    softmax.follow_maxima(scores, factors, out_);
    softmax.exponentiate(scores, factors, weights);
    add_product(out_, weights, tile.values);
  }

  const Params<kHeadSize>& params_;
  Storage<kHeadSize>& shared_;
  const fp8::WarpRows<Element, kHeadSize> rows_;
  warp::Operand<Float8, kHeadSize> query_;
  warp::Accumulator<kHeadSize> out_;  // these tensor cores sum FP8 products in full float32
};

template <class Element, int kHeadSize>
JAX_ATTN_DEVICE void run_kernel(Fp8Forward<Element, kHeadSize>, const Params<kHeadSize>& params) {
  static_assert(sizeof(Storage<kHeadSize>) <= kMaxSharedBytes, "the tiles must fit");
  Storage<kHeadSize>& shared = ptx::shared_storage<Storage<kHeadSize>>();
  if (ptx::thread_index() == 0) {
    shared.task = params.work.template task_or_part<false>(params.call.problem, tile_shape(),
                                                           ptx::block_index());
  }
  ptx::sync_block();
  if (shared.task.exists(Side::kQueries)) Block<Element, kHeadSize>(params, shared).run();
}

}  // namespace jax_attn::sm120
