// Warpgroup matrix products. Each runs as late as it may: in the wait that covers it. Until then
// its accumulator registers hold a marked NaN.
#include <bit>
#include <cstring>

#include "cuda/device/ptx/math.h"
#include "machine/matrix_layout.h"
#include "machine/memory.h"
#include "machine/truncation.h"

namespace jax_attn::sim {
namespace {

constexpr int kWarpRows = 16;
constexpr int kDepthBytes = 32;
constexpr int kMaxColumns = 256;

// One value for each of a warp's rows.
using Column = float __attribute__((vector_size(kWarpRows * sizeof(float))));

// The place in D of a lane's `i`-th register.
int row_of(int lane, int i) { return lane / 4 + 8 * (i / 2 % 2); }
int column_of(int lane, int i) { return 8 * (i / 4) + 2 * (lane % 4) + i % 2; }

template <class Element>
constexpr int kDepth = kDepthBytes / sizeof(Element);

template <class Element>
constexpr int kChunkElements = kChunkBytes / sizeof(Element);

template <class Element>
void widen_chunk(const void* chunk, float* values) {
  for (int i = 0; i < kChunkElements<Element>; ++i) {
    const auto bits = static_cast<const Element*>(chunk)[i].bits;
    if constexpr (std::is_same_v<Element, Float8>) {
      values[i] = widen_float8(bits);
    } else {
      values[i] = ptx::widen<Element>(bits);
    }
  }
}

MatrixLayout decode(uint64_t descriptor) {
  constexpr uint64_t kModelledBits = 0xc0003fff3fff3fff;
  constexpr int kSwizzleBytes[] = {0, 128, 64, 32};
  if (descriptor & ~kModelledBits) fail("a wgmma descriptor has a base offset or reserved bits");
  return {descriptor, kSwizzleBytes[descriptor >> 62]};
}

// A matrix in shared memory, with `size` rows of A or columns of B and 32 bytes of terms of the
// sum.
template <class Element>
class SharedOperand {
 public:
  SharedOperand(const Product& product, uint64_t descriptor, bool transposed, int first, int size)
      : transposed_(transposed), size_(size) {
    const MatrixLayout layout = decode(descriptor);
    if (layout.swizzle_bytes != kSwizzleSpan) check_unswizzled(layout, transposed);
    if (transposed && sizeof(Element) == 1) fail("wgmma cannot transpose FP8");
    // A row runs along the sum, or across it if transposed.
    const int rows = transposed ? kDepth<Element> : size,
              row_length = transposed ? size : kDepth<Element>;
    for (int row = 0; row < rows; ++row) {
      for (int element = 0; element < row_length; element += kChunkElements<Element>) {
        const uint32_t address = transposed
                                     ? layout.address(row, (first + element) * sizeof(Element))
                                     : layout.address(first + row, element * sizeof(Element));
        widen_chunk<Element>(read_chunk(product, address), &values_[row * row_length + element]);
      }
    }
  }

  float at(int index, int term) const {
    return values_[transposed_ ? term * size_ + index : index * kDepth<Element> + term];
  }

 private:
  static void check_unswizzled(const MatrixLayout& layout, bool transposed) {
    const uint32_t offset = shared_offset("wgmma", layout.start, kChunkBytes, kChunkBytes);
    if (const int written = this_block().races.provenance(offset).swizzle_bytes) {
      fail("wrong swizzle: wgmma reads with a span of ", layout.swizzle_bytes,
           " bytes what TMA wrote with ", written);
    }
    if (layout.swizzle_bytes != 0 || transposed) {
      fail("a wgmma swizzle of ", layout.swizzle_bytes, " bytes is not modelled for this operand");
    }
  }

  // The data must have been there at issue, and must stay until now.
  static const void* read_chunk(const Product& product, uint32_t address) {
    return read_asynchronously(this_block(), {"wgmma", product.clock_at_issue, this_warp().now()},
                               shared_offset("wgmma", address, kChunkBytes, kChunkBytes));
  }

  bool transposed_;
  int size_;
  float values_[kMaxColumns * kDepth<Element>];
};

}  // namespace

struct Product::Sums {
  Column columns[kMaxColumns];
  float* registers[kLanes];
};

namespace {

// A lane's registers alternate between its two rows, and the last two have the second 16 bytes.
template <class Element>
void read_a_from_registers(const Product& product, Column* a) {
  constexpr int kPerRegister = sizeof(uint32_t) / sizeof(Element);
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto& words = product.a_at_issue[lane];
    if (std::memcmp(words, product.a_registers[lane], sizeof words) != 0) {
      fail("the A registers of an unfinished wgmma were changed; a wait is missing");
    }
    float values[kChunkElements<Element>];
    widen_chunk<Element>(words, values);
    for (int i = 0; i < kChunkElements<Element>; ++i) {
      const int word = i / kPerRegister;
      const int term =
          word / 2 * kChunkElements<Element> + lane % 4 * kPerRegister + i % kPerRegister;
      a[term][lane / 4 + word % 2 * 8] = values[i];
    }
  }
}

template <class Element>
[[gnu::noinline]] void read_a_from_shared(const Product& product, Column* a) {
  const SharedOperand<Element> operand(product, product.instruction.a,
                                       product.instruction.transpose_a,
                                       this_warp().index % kWarpgroupWarps * kWarpRows, kWarpRows);
  for (int term = 0; term < kDepth<Element>; ++term) {
    for (int row = 0; row < kWarpRows; ++row) a[term][row] = operand.at(row, term);
  }
}

// In FP8, every term and the result are cut, towards zero, to 13 bits below the largest of them.
template <size_t kTerms>
Column truncated_sum(const Column (&terms)[kTerms]) {
  using Bits = int32_t __attribute__((vector_size(sizeof(Column))));
  constexpr int kExponent = 0x7f800000, kSmallest = 0x20000000, kKeptBits = ~0 << (23 - 13);
  Bits largest = Bits{} + kSmallest;
  for (const Column& term : terms) {
    const Bits exponent = Bits(term) & kExponent;
    largest = exponent > largest ? exponent : largest;
  }
  const Column unit = Column(largest) * 0x1p-13f, inverse = 1.0f / unit;
  Bits units{};
  Column exact{};
  for (const Column& term : terms) {
    units += __builtin_convertvector(term * inverse, Bits);
    exact += term;
  }
  const Column sum = __builtin_convertvector(units, Column) * unit;
  return largest == kExponent ? exact : Column(Bits(sum) & kKeptBits);
}

template <class Element>
void multiply_as(const Product& product) {
  const WgmmaInstruction& instruction = product.instruction;
  Column a[kDepth<Element>];
  (product.a_registers[0] ? read_a_from_registers<Element> : read_a_from_shared<Element>)(product,
                                                                                          a);
  const SharedOperand<Element> b(product, instruction.b, instruction.transpose_b, 0,
                                 instruction.columns);
  for (int column = 0; column < instruction.columns; ++column) {
    Column& total = product.sums->columns[column];
    if constexpr (std::is_same_v<Element, Float8>) {
      Column terms[kDepth<Element> + 1];
      for (int term = 0; term < kDepth<Element>; ++term) terms[term] = a[term] * b.at(column, term);
      terms[kDepth<Element>] = instruction.accumulate ? total : Column{};
      total = truncated_sum(terms);
    } else {
      Column sum{};
      for (int term = 0; term < kDepth<Element>; ++term) sum += a[term] * b.at(column, term);
      total = instruction.accumulate ? sim::accumulate(total, sum) : sum;
    }
  }
}

void multiply(const Product& product) {
  const Format format = product.instruction.format;
  if (format == Format::kFloat8) return multiply_as<Float8>(product);
  format == Format::kBFloat16 ? multiply_as<BFloat16>(product) : multiply_as<Float16>(product);
}

void return_registers(const Product& product) {
  for (int lane = 0; lane < kLanes; ++lane) {
    float* const d = product.sums->registers[lane];
    for (int i = 0; i < product.instruction.columns / 2; ++i) {
      if (std::bit_cast<uint32_t>(d[i]) != kUnfinishedBits) {
        fail("the accumulator of an unfinished wgmma was written; a wait is missing");
      }
      d[i] = product.sums->columns[column_of(lane, i)][row_of(lane, i)];
    }
  }
}

// By the first lane of its warp to reach the instruction.
void open_product(const WgmmaInstruction& instruction, const float* d) {
  Warp& warp = this_warp();
  if (instruction.columns % 8 != 0 || instruction.columns > kMaxColumns) {
    fail("there is no wgmma of ", instruction.columns, " columns");
  }
  std::shared_ptr<Product::Sums> sums;
  for (const Product& earlier : warp.products) {
    if (earlier.sums->registers[this_thread().lane()] == d) sums = earlier.sums;
  }
  Product& product = warp.products.emplace_back();
  product.instruction = instruction;
  product.group = this_thread().groups_committed;
  product.clock_at_issue = warp.clock;
  product.takes_registers = !sums;
  product.sums = sums ? sums : std::make_shared<Product::Sums>();
  warp.tick();
}

// No warp's share can finish before all four have issued theirs.
void wait_for_warpgroup(int64_t products) {
  const Warp* const first = &this_warp() - this_warp().index % kWarpgroupWarps;
  if (this_block().warps.size() % kWarpgroupWarps != 0) fail("wgmma needs whole warpgroups");
  wait_until(
      [&] {
        return std::all_of(first, first + kWarpgroupWarps,
                           [&](const Warp& warp) { return warp.products_issued() >= products; });
      },
      [] { return text("the rest of its warpgroup to issue a wgmma"); });
}

}  // namespace

void wgmma(const WgmmaInstruction& instruction, float* d, const uint32_t* a_registers) {
  Thread& thread = this_thread();
  Warp& warp = this_warp();
  const int lane = thread.lane();
  if (!thread.wgmma_fenced) fail("a wgmma has no wgmma.fence before it");
  if (thread.products_issued == warp.products_issued()) open_product(instruction, d);
  Product& product = warp.products[thread.products_issued++ - warp.products_retired];
  if (product.instruction != instruction) fail("the lanes of a warp issue different wgmmas");

  product.a_registers[lane] = a_registers;
  if (a_registers) std::copy_n(a_registers, 4, product.a_at_issue[lane]);
  if (!product.takes_registers) return;
  product.sums->registers[lane] = d;
  for (int i = 0; i < instruction.columns / 2; ++i) {
    product.sums->columns[column_of(lane, i)][row_of(lane, i)] = d[i];
    d[i] = std::bit_cast<float>(kUnfinishedBits);
  }
}

void wgmma_wait(int pending) {
  Warp& warp = this_warp();
  this_thread().wgmma_fenced = false;
  converge("wgmma.wait_group", [&] {
    const int64_t first_pending_group = this_thread().groups_committed - pending;
    while (!warp.products.empty() && warp.products.front().group < first_pending_group) {
      wait_for_warpgroup(warp.products_retired + 1);
      const Product& product = warp.products.front();
      multiply(product);
      if (product.sums.use_count() == 1) return_registers(product);
      warp.products.pop_front();
      ++warp.products_retired;
    }
  });
}

void report_unfinished_value() {
  fail("the accumulator of an unfinished wgmma was read; a wait is missing");
}

}  // namespace jax_attn::sim

namespace jax_attn::ptx {

void wgmma_fence() {
  sim::converge("wgmma.fence");
  sim::this_thread().wgmma_fenced = true;
}

void wgmma_commit() { ++sim::this_thread().groups_committed; }

}  // namespace jax_attn::ptx
