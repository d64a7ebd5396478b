#include <dlfcn.h>

#include "cuda/host/driver.h"

namespace jax_attn::cuda {

namespace {

// A name can stand for several functions. This asks for the one whose signature driver.h has.
constexpr int kCudaVersion = 12000;

Driver load() {
  void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) throw std::runtime_error(std::string("loading NVIDIA's driver: ") + dlerror());

  using LookUp = Status(const char* name, void* function, int version, uint64_t flags, int* found);
  auto* const look_up = reinterpret_cast<LookUp*>(dlsym(library, "cuGetProcAddress_v2"));
  if (!look_up) throw std::runtime_error("the NVIDIA driver is older than 525");

  const auto find = [&](auto*& function, const char* name) {
    int found;
    if (look_up(name, &function, kCudaVersion, 0, &found) != 0 || !function)
      throw std::runtime_error(std::string("the NVIDIA driver lacks ") + name);
  };
  Driver loaded{};
  find(loaded.get_error_name, "cuGetErrorName");
  find(loaded.get_error_string, "cuGetErrorString");
  find(loaded.get_device, "cuDeviceGet");
  find(loaded.get_device_attribute, "cuDeviceGetAttribute");
  find(loaded.exchange_capture_mode, "cuThreadExchangeStreamCaptureMode");
  find(loaded.load_module, "cuModuleLoad");
  find(loaded.load_module_data, "cuModuleLoadData");
  find(loaded.get_function, "cuModuleGetFunction");
  find(loaded.set_function_attribute, "cuFuncSetAttribute");
  find(loaded.launch, "cuLaunchKernelEx");
  find(loaded.fill, "cuMemsetD8Async");
  find(loaded.encode_tensor_map, "cuTensorMapEncodeTiled");
  return loaded;
}

}  // namespace

const Driver& driver() {
  static const Driver loaded = load();
  return loaded;
}

}  // namespace jax_attn::cuda
