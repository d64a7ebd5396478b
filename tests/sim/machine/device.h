// The simulated device, as a test sees it. There is one, and it serves one call at a time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <string>
#include <vector>

namespace jax_attn::sim {

struct Settings {
  uint32_t seed = 0;
  bool copies_land_late = true;  // as late as the program allows; otherwise at a random moment
  int multiprocessors = 3;
  int compute_capability = 90;
  bool truncates_sums = false;  // see truncation.h
  int l2_bytes = 1 << 20;  // so small that small inputs have several sections in their schedule
};

// The global memory that kernels may touch.
struct Allocation {
  std::string name;
  std::byte* data;
  size_t bytes;
  bool writable;
};

struct DeviceState {
  std::mutex mutex;
  Settings settings;
  std::vector<Allocation> allocations;
  int64_t launches = 0;
};

extern DeviceState device;

// Holds the device for one call, and makes its buffers global memory.
class DeviceCall {
 public:
  DeviceCall() : lock_(device.mutex) { device.allocations.clear(); }

  void add_input(const std::string& name, const void* data, size_t bytes);

  // Fills it with NaN, unless it is an input that is updated in place.
  void add_output(const std::string& name, void* data, size_t bytes);

 private:
  std::lock_guard<std::mutex> lock_;
};

}  // namespace jax_attn::sim
