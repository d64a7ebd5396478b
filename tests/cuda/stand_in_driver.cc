// A libcuda.so.1 of version DRIVER_VERSION with one H100, which prints what it is asked to do.
//
// It is written against NVIDIA's own cuda.h, and so checks the declarations in cuda/host/driver.h.
// It has only functions of CUDA 12.0, and hands one out only for a version that it knows.
#include <cuda.h>

#include <cstdio>
#include <filesystem>
#include <map>
#include <string>

namespace {

CUresult describe(CUresult, const char** text) { return *text = "stand-in", CUDA_SUCCESS; }
CUresult get_device(CUdevice* device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; }

CUresult get_attribute(int* value, CUdevice_attribute which, CUdevice) {
  const std::map<CUdevice_attribute, int> attributes{
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 9},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 0},
      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 132},
      {CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, 50 << 20},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 227 * 1024}};
  return *value = attributes.at(which), CUDA_SUCCESS;
}

CUresult exchange_capture_mode(CUstreamCaptureMode* mode) {
  return *mode == CU_STREAM_CAPTURE_MODE_RELAXED ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult load_module(CUmodule* module, const char* path) {
  *module = reinterpret_cast<CUmodule>(new std::filesystem::path(path));
  return std::filesystem::exists(path) ? CUDA_SUCCESS : CUDA_ERROR_FILE_NOT_FOUND;
}

CUresult load_module_data(CUmodule*, const void*) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult get_function(CUfunction* function, CUmodule module, const char* symbol) {
  const std::string image = *reinterpret_cast<std::filesystem::path*>(module);
  return *function = reinterpret_cast<CUfunction>(new std::string(image + " " + symbol)),
         CUDA_SUCCESS;
}

CUresult set_attribute(CUfunction, CUfunction_attribute which, int) {
  return which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES ? CUDA_SUCCESS
                                                                  : CUDA_ERROR_INVALID_VALUE;
}

// The image, the symbol, blocks, threads, shared bytes, the cluster's size and an early start.
CUresult launch(const CUlaunchConfig* config, CUfunction function, void**, void**) {
  int cluster = 1, starts_early = 0;
  for (unsigned i = 0; i < config->numAttrs; ++i) {
    const CUlaunchAttribute& each = config->attrs[i];
    if (each.id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) cluster = each.value.clusterDim.x;
    if (each.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
      starts_early = each.value.programmaticStreamSerializationAllowed;
  }
  std::printf("%s %u %u %u %d %d\n", reinterpret_cast<std::string*>(function)->c_str(),
              config->gridDimX, config->blockDimX, config->sharedMemBytes, cluster, starts_early);
  return CUDA_SUCCESS;
}

CUresult fill(CUdeviceptr, unsigned char, size_t, CUstream) { return CUDA_SUCCESS; }

CUresult encode(CUtensorMap*, CUtensorMapDataType type, cuuint32_t, void*, const cuuint64_t*,
                const cuuint64_t*, const cuuint32_t*, const cuuint32_t*,
                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill filler) {
  const bool is_as_meant =
      type == CU_TENSOR_MAP_DATA_TYPE_UINT16 && interleave == CU_TENSOR_MAP_INTERLEAVE_NONE &&
      swizzle == CU_TENSOR_MAP_SWIZZLE_128B && promotion == CU_TENSOR_MAP_L2_PROMOTION_L2_128B &&
      filler == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;
  return is_as_meant ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

// The cast fails to compile unless the stand-in has the signature of NVIDIA's function.
#define OFFER(name, stand_in) \
  {#name, reinterpret_cast<void*>(static_cast<decltype(&name)>(stand_in))}

const std::map<std::string, void*> kFunctions{
    OFFER(cuGetErrorName, describe),
    OFFER(cuGetErrorString, describe),
    OFFER(cuDeviceGet, get_device),
    OFFER(cuDeviceGetAttribute, get_attribute),
    OFFER(cuThreadExchangeStreamCaptureMode, exchange_capture_mode),
    OFFER(cuModuleLoad, load_module),
    OFFER(cuModuleLoadData, load_module_data),
    OFFER(cuModuleGetFunction, get_function),
    OFFER(cuFuncSetAttribute, set_attribute),
    OFFER(cuLaunchKernelEx, launch),
    OFFER(cuMemsetD8Async, fill),
    OFFER(cuTensorMapEncodeTiled, encode)};

}  // namespace

CUresult cuDriverGetVersion(int* version) { return *version = DRIVER_VERSION, CUDA_SUCCESS; }

CUresult cuGetProcAddress_v2(const char* name, void** function, int version, cuuint64_t,
                             CUdriverProcAddressQueryResult*) {
  if (version > DRIVER_VERSION) return CUDA_ERROR_INVALID_VALUE;
  *function = kFunctions.contains(name) ? kFunctions.at(name) : nullptr;
  return CUDA_SUCCESS;
}
