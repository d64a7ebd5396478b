// A GPU as the plan sees it, and which families of kernels run on it. It need not be present.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace jax_attn::cuda {

// What a binary was compiled for.
struct Build {
  std::vector<int> architectures;  // compute capabilities
  bool has_ptx = false;            // from which the driver compiles for any other

  // From such as "80 90 ptx".
  static Build parse(const std::string& names);
};

struct Device {
  int compute_capability;  // 90 for 9.0
  int multiprocessors;
  int64_t l2_bytes;
  int block_shared_bytes;  // the most that a block may ask for
  const Build* build;

  // With the caches that such GPUs usually have.
  static Device like(int compute_capability, int multiprocessors, const Build& build);

  // On one multiprocessor, as far as shared memory decides it.
  int resident_blocks(int shared_bytes) const {
    constexpr int kReservedBytes = 1024;
    return (block_shared_bytes + kReservedBytes) / (shared_bytes + kReservedBytes);
  }
};

// A family is named by the first compute capability that runs it. Exported programs store these
// numbers, for the family that JAX_ATTN_KERNELS chose.
enum Family : int { kNoneChosen = 0, kSm80 = 80, kSm90 = 90, kSm100 = 100, kSm120 = 120 };

inline constexpr Family kFamilies[] = {kSm120, kSm100, kSm90, kSm80};

// Why no kernel at all runs, with this choice of a family. Empty if some do.
std::string device_refusal(const Device& device, int chosen);

// These are for a device that is not refused. The portable family always runs.
bool runs(Family family, const Device& device, int chosen);
std::string why_not(Family family, const Device& device, int chosen);

// The device's own family, if that has not yet run on hardware and so is taken only when chosen.
Family opt_in_family(const Device& device);

}  // namespace jax_attn::cuda
