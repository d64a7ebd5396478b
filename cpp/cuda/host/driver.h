// The few functions of NVIDIA's driver that we call, declared here so that the build needs no
// toolkit. All are in CUDA 12.0, which is driver 525. tests/cuda/test_driver.py holds them against
// cuda.h.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

#include "cuda/device/tensor_map.h"

namespace jax_attn::cuda {

using Status = int;  // 0 for success
using StreamHandle = struct StreamObject*;
using Module = struct ModuleObject*;
using FunctionHandle = struct FunctionObject*;

enum class DeviceAttribute {
  kMultiprocessors = 16,
  kL2Bytes = 38,
  kMajor = 75,
  kMinor = 76,
  kBlockSharedBytes = 97,  // the most that a block may ask for
};

enum class FunctionAttribute { kMaxDynamicSharedBytes = 8 };
enum class CaptureMode { kRelaxed = 2 };

struct LaunchAttribute {
  enum { kClusterSize = 4, kStartsEarly = 6 } id;
  alignas(8) unsigned value[16];
};

struct LaunchConfig {
  unsigned blocks[3];
  unsigned threads[3];
  unsigned shared_bytes;
  StreamHandle stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

// The options of a tensor map.
enum class MapElement { k16Bits = 1 };
enum class MapInterleave { kNone = 0 };
enum class MapSwizzle { kNone = 0, k128Bytes = 3 };
enum class MapL2Promotion { k128Bytes = 2 };
enum class MapFill { kZeros = 0 };

struct Driver {
  Status (*get_error_name)(Status, const char** name);
  Status (*get_error_string)(Status, const char** text);
  Status (*get_device)(int* device, int ordinal);
  Status (*get_device_attribute)(int* value, DeviceAttribute, int device);
  Status (*exchange_capture_mode)(CaptureMode*);
  Status (*load_module)(Module*, const char* path);
  Status (*load_module_data)(Module*, const void* image);
  Status (*get_function)(FunctionHandle*, Module, const char* symbol);
  Status (*set_function_attribute)(FunctionHandle, FunctionAttribute, int value);
  Status (*launch)(const LaunchConfig*, FunctionHandle, const void* const* params, void** extra);
  Status (*fill)(void* data, unsigned char value, size_t bytes, StreamHandle);
  Status (*encode_tensor_map)(TensorMap*, MapElement, uint32_t rank, const void* data,
                              const uint64_t* sizes, const uint64_t* strides, const uint32_t* box,
                              const uint32_t* element_strides, MapInterleave, MapSwizzle,
                              MapL2Promotion, MapFill);
};

// Loads it in the first call, so that the module imports on a machine without one.
const Driver& driver();

// Throws an error that names `action` and the driver's cause, unless `status` is success.
inline void check(Status status, std::string_view action) {
  if (status == 0) return;
  const char *name = nullptr, *text = nullptr;
  driver().get_error_name(status, &name);
  driver().get_error_string(status, &text);
  throw std::runtime_error(std::string(action) + ": " + (name ? name : std::to_string(status)) +
                           ", " + (text ? text : "an unknown error"));
}

// Loading is no work on a stream, but while a graph is captured the driver forbids it by default.
class OutsideCapture {
 public:
  OutsideCapture() { driver().exchange_capture_mode(&mode_); }
  ~OutsideCapture() { driver().exchange_capture_mode(&mode_); }

 private:
  CaptureMode mode_ = CaptureMode::kRelaxed;
};

}  // namespace jax_attn::cuda
