// The steps of a backward task: those of each of its heads in turn.
#pragma once

#include "rocm/cdna/held_rows.h"
#include "rocm/cdna/params.h"

namespace jax_attn::cdna {

template <Tiles kTiles>
class Steps {
 public:
  struct Step : gpu::Step {
    int head;
  };

  JAX_ATTN_DEVICE explicit Steps(const gpu::Task& task)
      : task_(task), head_(task.head), stream_(stream_of(head_)), left_(count()) {}

  JAX_ATTN_DEVICE Step take() {
    while (kTiles.side == Side::kKeys && left_ == 0) stream_ = stream_of(++head_), left_ = count();
    --left_;
    return {isa::uniform(stream_.take_last()), head_};
  }

 private:
  JAX_ATTN_DEVICE static const gpu::WorkList& work() {
    return isa::argument<BackwardParams>().work;
  }
  JAX_ATTN_DEVICE gpu::TileStream stream_of(int head) const {
    return work().stream<true>(task_, shape_of<kTiles>(), head);
  }
  JAX_ATTN_DEVICE int count() const {
    return isa::uniform(work().steps<true>(task_, head_, stream_));
  }

  const gpu::Task& task_;
  int head_;
  gpu::TileStream stream_;
  int left_;
};

}  // namespace jax_attn::cdna
