// tcgen05's products, copies and commits. Each has its effect at once, and the race detectors check
// that nobody could tell. One thread's operations count as ordered among themselves.
#include "cuda/device/ptx/tensor_core.h"

#include <cmath>
#include <cstring>

#include "cuda/device/ptx/packed_math.h"
#include "machine/matrix_layout.h"
#include "machine/mbarrier.h"
#include "machine/memory.h"
#include "machine/tensor_memory.h"
#include "machine/truncation.h"

namespace jax_attn::sim {
namespace {

constexpr int kDepthBytes = 32, kMostTerms = 64, kMostColumns = 256;
constexpr int kRows = TensorMemory::kRows;

enum class Type { kFloat16, kBFloat16, kE4M3, kE2M1 };

int bits_of(Type type) { return type == Type::kE2M1 ? 4 : type == Type::kE4M3 ? 8 : 16; }

// Of 16 bytes.
void widen_chunk(Type type, const void* chunk, float* values) {
  const auto* const bytes = static_cast<const uint8_t*>(chunk);
  const auto* const halves = static_cast<const uint16_t*>(chunk);
  const auto each = [&](int count, auto widen) {
    for (int i = 0; i < count; ++i) values[i] = widen(i);
  };
  if (type == Type::kFloat16) each(8, [&](int i) { return ptx::widen<Float16>(halves[i]); });
  if (type == Type::kBFloat16) each(8, [&](int i) { return ptx::widen<BFloat16>(halves[i]); });
  if (type == Type::kE4M3) each(16, [&](int i) { return widen_float8(bytes[i]); });
  if (type == Type::kE2M1) each(32, [&](int i) { return widen_float4(bytes[i / 2] >> i % 2 * 4); });
}

// The instruction descriptor, as the PTX manual's tables give it.
struct Instruction {
  Type type;
  bool transposes_a, transposes_b;
  int rows, columns, terms;
  int scaled_block = 0;
  bool scales_are_powers_of_two = false;
  int a_scale_byte = 0, b_scale_byte = 0;

  explicit Instruction(const TensorMma& mma) {
    const auto field = [&](int first, int bits) {
      return int(mma.instruction >> first & ((1 << bits) - 1));
    };
    const bool is_scaled = mma.kind == MmaKind::kMxF8F6F4 || mma.kind == MmaKind::kMxF4NvF4;
    const uint32_t modelled_bits = is_scaled ? 0x7fff9fb0 : 0x1f7f9fb0;
    const int code = field(7, 3), first_code = mma.kind == MmaKind::kMxF4NvF4;
    if ((mma.instruction & ~modelled_bits) || code != field(10, 3) ||
        (!is_scaled && field(4, 2) != 1) || code < first_code ||
        code > first_code + (mma.kind == MmaKind::kF16)) {
      fail("the instruction descriptor ", std::hex, mma.instruction, " is invalid or not modelled");
    }
    type = mma.kind == MmaKind::kF16 ? Type(code) : first_code ? Type::kE2M1 : Type::kE4M3;
    transposes_a = field(15, 1), transposes_b = field(16, 1);
    columns = field(17, 6) * 8, rows = field(24, 5) * 16, terms = kDepthBytes * 8 / bits_of(type);
    if (is_scaled) {
      scaled_block = type == Type::kE2M1 ? 16 : 32;
      scales_are_powers_of_two = field(23, 1);
      b_scale_byte = field(4, 2), a_scale_byte = field(29, 2);
    }
    check(mma);
  }

 private:
  void check(const TensorMma& mma) const {
    const bool is_folded = mma.blocks == 2 && rows == kRows;
    if ((rows != mma.blocks * kRows && !is_folded) || columns % (16 * mma.blocks) != 0 ||
        columns == 0 || columns > kMostColumns ||
        (is_folded && (scaled_block || mma.a_is_in_tensor_memory))) {
      fail("a product of ", rows, " by ", columns, " in ", mma.blocks,
           " blocks is invalid or not modelled");
    }
    if (((transposes_a || transposes_b) && bits_of(type) != 16) ||
        (transposes_a && mma.a_is_in_tensor_memory)) {
      fail("such an operand cannot be transposed, or that is not modelled");
    }
    if (scaled_block && (std::max(a_scale_byte, b_scale_byte) + terms / scaled_block > 4 ||
                         (type == Type::kE4M3 && !scales_are_powers_of_two))) {
      fail("the instruction descriptor's scales do not fit its kind");
    }
  }
};

MatrixLayout decode(uint64_t descriptor) {
  constexpr uint64_t kFields = 0x3fff3fff3fff, kVersion = uint64_t{1} << 46,
                     kSwizzle128 = uint64_t{2} << 61;
  const uint64_t rest = descriptor & ~kFields;
  if (rest != kVersion && rest != (kVersion | kSwizzle128)) {
    fail("the shared memory descriptor ", std::hex, descriptor, " is invalid or not modelled");
  }
  return {descriptor, rest == kVersion ? 0 : kSwizzleSpan};
}

// One block's part of one operation.
class Operation {
 public:
  Operation(const char* what, int rank, int blocks)
      : what_(what),
        memory(tensor_memory_of(what, blocks == 1 ? this_block() : block_of_rank(what, rank),
                                blocks)) {
    if (blocks == 2 && this_block().index % 2 != 0)
      fail(what, " from a pair's second block is not modelled");
    if (memory.issuer && memory.issuer != &this_thread())
      fail(what, " from a second thread is not modelled");
    memory.issuer = &this_thread();
    ++memory.operations;
  }

  // `address` is of lane 0.
  void touch(uint32_t address, int columns, bool is_write) const {
    for (int quarter = 0; quarter < memory.kQuarters; ++quarter) {
      memory.touch(what_, {kTensorCores, memory.operations}, this_warp().tensor_clock, quarter,
                   address, columns, is_write);
    }
  }

  const void* read_chunk(const MatrixLayout& layout, int row, int byte) const {
    Block& block = memory.block;
    const uint32_t offset =
        shared_offset(what_, layout.address(row, byte), kChunkBytes, kChunkBytes);
    const int written = block.races.provenance(offset).swizzle_bytes;
    if (written && written != layout.swizzle_bytes) {
      fail("wrong swizzle: ", what_, " reads with a span of ", layout.swizzle_bytes,
           " bytes what TMA wrote with ", written);
    }
    return read_asynchronously(
        block, {what_, this_warp().clock, {block.first_agent + kTensorCores, memory.operations}},
        offset);
  }

 private:
  const char* what_;

 public:
  TensorMemory& memory;
};

// Rows of A or columns of B, term by term.
struct Matrix {
  alignas(64) float values[kMostTerms][kMostColumns];

  void read_shared(const Operation& operation, const Instruction& own, uint64_t descriptor,
                   bool is_transposed, int first, int size) {
    const MatrixLayout layout = decode(descriptor);
    if (is_transposed && !layout.swizzle_bytes)
      fail("a transposed operand without a swizzle is not modelled");
    const int chunk_terms = own.terms / 2;
    for (int term = 0; is_transposed && term < own.terms; ++term) {
      for (int i = 0; i < size; i += chunk_terms) {
        widen_chunk(own.type, operation.read_chunk(layout, term, 2 * i), &values[term][first + i]);
      }
    }
    for (int i = 0; !is_transposed && i < size; ++i) {
      set_terms(own, first + i, operation.read_chunk(layout, i, 0),
                operation.read_chunk(layout, i, kChunkBytes));
    }
  }

  void read_tensor_memory(const Operation& operation, const Instruction& own, uint32_t column) {
    operation.touch(column, kDepthBytes / sizeof(uint32_t), false);
    for (int row = 0; row < kRows; ++row) {
      const uint32_t* const words = &operation.memory.words[row][column];
      set_terms(own, row, words, words + kChunkBytes / sizeof(uint32_t));
    }
  }

  // Number i has its scales in lane i % 32 of every quarter, in column i / 32.
  void scale(const Operation& operation, const Instruction& own, uint32_t column, int first_byte,
             int size) {
    operation.touch(column, size / kLanes, false);
    for (int term = 0; term < own.terms; ++term) {
      for (int i = 0; i < size; ++i) {
        const uint32_t word = operation.memory.words[i % kRows][column + i / kLanes];
        const uint8_t bits = word >> 8 * (first_byte + term / own.scaled_block);
        const float power = bits == 0xff ? NAN : std::ldexp(1.0f, bits - 127);
        values[term][i] *= own.scales_are_powers_of_two ? power : widen_float8(bits & 0x7f);
      }
    }
  }

 private:
  void set_terms(const Instruction& own, int index, const void* first_chunk,
                 const void* second_chunk) {
    float terms[kMostTerms];
    widen_chunk(own.type, first_chunk, terms);
    widen_chunk(own.type, second_chunk, terms + own.terms / 2);
    for (int term = 0; term < own.terms; ++term) values[term][index] = terms[term];
  }
};

// With only 64 rows in a block, the second half of the columns lies in the upper 64 lanes.
void multiply(const Operation& operation, const TensorMma& mma, const Instruction& own,
              const Matrix& a, const Matrix& b) {
  constexpr int kAtOnce = 8;
  using Run [[gnu::vector_size(64), gnu::aligned(4)]] = float;
  using Floats [[gnu::vector_size(sizeof(Run))]] = float;
  const int rows = own.rows / mma.blocks, width = own.columns * rows / kRows;
  operation.touch(mma.result, width, true);
  for (int lane = 0; lane < kRows; lane += kAtOnce) {
    for (int column = 0; column < width; column += sizeof(Run) / sizeof(float)) {
      Run sums[kAtOnce] = {};
      for (int term = 0; term < own.terms; ++term) {
        const Run right =
            *reinterpret_cast<const Run*>(&b.values[term][lane / rows * width + column]);
        for (int i = 0; i < kAtOnce; ++i) sums[i] += a.values[term][lane % rows + i] * right;
      }
      for (int i = 0; i < kAtOnce; ++i) {
        Run& total =
            *reinterpret_cast<Run*>(&operation.memory.words[lane + i][mma.result + column]);
        total = mma.accumulates ? sim::accumulate<Floats>(total, sums[i]) : sums[i];
      }
    }
  }
}

}  // namespace

void tensor_mma(const TensorMma& mma) {
  static Matrix a, b, scaled_b;  // too large for a fiber's stack
  const Instruction own(mma);
  const int share = own.columns / mma.blocks;
  std::vector<Operation> parts;
  for (int rank = 0; rank < mma.blocks; ++rank) {
    b.read_shared(parts.emplace_back("tcgen05.mma", rank, mma.blocks), own, mma.b, own.transposes_b,
                  rank * share, share);
  }
  for (const Operation& part : parts) {
    if (mma.a_is_in_tensor_memory) {
      a.read_tensor_memory(part, own, mma.a);
    } else {
      a.read_shared(part, own, mma.a, own.transposes_a, 0, own.rows / mma.blocks);
    }
    if (own.scaled_block) {
      a.scale(part, own, mma.a_scales, own.a_scale_byte, kRows);
      (scaled_b = b).scale(part, own, mma.b_scales, own.b_scale_byte, own.columns);
    }
    multiply(part, mma, own, a, own.scaled_block ? scaled_b : b);
  }
}

void copy_scales(uint32_t target, uint64_t source, int blocks) {
  for (int rank = 0; rank < blocks; ++rank) {
    const Operation part("tcgen05.cp", rank, blocks);
    part.touch(target, kChunkBytes / sizeof(uint32_t), true);
    for (int lane = 0; lane < kRows; ++lane) {
      std::memcpy(&part.memory.words[lane][target],
                  part.read_chunk(decode(source), lane % kLanes, 0), kChunkBytes);
    }
  }
}

void commit_mmas(ptx::Mbarrier& barrier, int blocks) {
  Clock finished;
  this_warp().release_to(finished);
  std::vector<Operation> parts;
  for (int rank = 0; rank < blocks; ++rank) {
    const TensorMemory& memory = parts.emplace_back("tcgen05.commit", rank, blocks).memory;
    finished.epochs[memory.block.first_agent + kTensorCores] = memory.operations;
  }
  for (const Operation& part : parts) start_arrival(part.memory.block, barrier, finished);
}

}  // namespace jax_attn::sim
