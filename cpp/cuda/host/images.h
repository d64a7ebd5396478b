// Finds a kernel among the images that the build compiled from cuda/lists/, and loads it.
//
// They are files beside the module, in a folder for each architecture: "90" for machine code that
// also runs on later GPUs of its major version, "90a" for that which does not, and "ptx" for what
// the driver compiles itself. Each image has a text file with its symbols.
#pragma once

#include <filesystem>
#include <string>
#include <typeinfo>

#include "cuda/host/driver.h"

namespace jax_attn::cuda {

struct LoadedKernel {
  std::string name;
  FunctionHandle function;
  int storage_bytes;
  int architecture;  // that it was compiled for, which may be earlier than the GPU's
};

void use_images_in(const std::filesystem::path& folder);

// The GPU's context must be current, as it is while XLA runs a program.
const LoadedKernel& load_kernel(const std::type_info& kernel, int ordinal, int compute_capability);

}  // namespace jax_attn::cuda
