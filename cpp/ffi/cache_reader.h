// Reads the format and the layout of the keys or the values of a cache.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "core/cache.h"
#include "ffi/reader.h"

namespace jax_attn::ffi {

// An array of (pools, pages, slots, heads, channels), of which some axes may be missing or swapped.
class CacheReader {
 public:
  CacheReader(const NamedBuffer& buffer, bool has_pages, bool heads_first)
      : buffer_(buffer),
        has_pages_(has_pages),
        heads_first_(heads_first),
        sizes_(sizes_of(buffer)) {}

  CacheFormat format() const {
    if (buffer_.type() == DataType::F8E4M3FN) return CacheFormat::kFloat8;
    if (buffer_.type() == DataType::S8) return CacheFormat::kInt8;
    return buffer_.type() == DataType::U8 ? CacheFormat::kNvFloat4 : CacheFormat::kUnquantised;
  }

  int pools() const { return sizes_.pools; }
  int pages() const { return sizes_.pages; }
  int slots() const { return sizes_.slots; }
  int heads() const { return sizes_.heads; }
  int channels() const { return sizes_.last * per_element(); }
  double rows() const { return double(pools()) * pages() * slots() * heads(); }
  RowStrides strides() const { return strides_of(sizes_); }

  // Checks that it has the leading axes of `like`, and `type` unless it is quantised.
  void* data(const CacheReader& like, int expected_channels, DataType type) const {
    std::vector<int64_t> shape = like.buffer_.shape();
    shape.back() = ceil_div(expected_channels, per_element());
    void* const first = buffer_.data(format() == CacheFormat::kUnquantised ? type : buffer_.type());
    if (buffer_.shape() != shape || channels() != expected_channels)
      buffer_.reject_shape(describe(shape));
    return first;
  }

  // Each axis of the scales is whole or 1, but for the last.
  Quantisation quantisation(const std::optional<NamedBuffer>& scales) const {
    const bool in_blocks = format() == CacheFormat::kNvFloat4;
    if (!scales != (format() == CacheFormat::kUnquantised)) {
      reject("a quantised cache needs scales, and any other takes none");
    }
    if (!scales) return {format()};
    const Sizes own = sizes_of(*scales);
    const auto fits = [&](int Sizes::* axis) {
      return own.*axis == 1 || own.*axis == sizes_.*axis;
    };
    if (scales->rank() != buffer_.rank() || !fits(&Sizes::pools) || !fits(&Sizes::pages) ||
        !fits(&Sizes::slots) || !fits(&Sizes::heads) ||
        (in_blocks ? int64_t{own.last} * kNvFloat4Block != channels() : own.last != 1)) {
      scales->reject_shape("a scale for each row or block of " + describe(buffer_.shape()) +
                           ", or fewer");
    }
    return {format(), scales->data(in_blocks ? DataType::F8E4M3FN : DataType::F32),
            strides_of(own)};
  }

 private:
  struct Sizes {
    int pools, pages, slots, heads, last;
  };

  int per_element() const { return format() == CacheFormat::kNvFloat4 ? 2 : 1; }

  Sizes sizes_of(const NamedBuffer& buffer) const {
    std::array<int, 5> sizes{1};
    if (has_pages_ && buffer.rank() == 5) {
      sizes = buffer.sizes<5>();
    } else {
      std::ranges::copy(buffer.sizes<4>(), sizes.begin() + 1);
      if (!has_pages_) std::swap(sizes[0], sizes[1]);
    }
    if (heads_first_) std::swap(sizes[2], sizes[3]);
    return {sizes[0], sizes[1], sizes[2], sizes[3], sizes[4]};
  }

  RowStrides strides_of(Sizes sizes) const {
    uint32_t rows = 1;
    const auto next = [&](int size) { return size == 1 ? 0 : std::exchange(rows, rows * size); };
    RowStrides strides;
    if (heads_first_) strides.slot = next(sizes.slots);
    strides.head = next(sizes.heads);
    if (!heads_first_) strides.slot = next(sizes.slots);
    strides.page = next(sizes.pages);
    strides.pool = next(sizes.pools);
    return strides;
  }

  NamedBuffer buffer_;
  bool has_pages_;
  bool heads_first_;
  Sizes sizes_;
};

}  // namespace jax_attn::ffi
